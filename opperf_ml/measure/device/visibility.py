"""The environment variables that hide a host's other devices from a process."""

from collections.abc import Mapping

# By kind of device. The first that is set counts.
_VARIABLES = {
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
}


def visible_devices(kind: str, environment: Mapping[str, str]) -> list[str]:
    """The host's names for the devices that torch sees, in torch's order.

    The list is empty if no device is hidden.
    """
    for variable in _VARIABLES[kind]:
        if environment.get(variable):
            return environment[variable].replace(",", " ").split()
    return []


def torch_device(kind: str, name_on_host: str, environment: Mapping[str, str]) -> str:
    """Torch's name for a device, such as "npu:0" for the host's device 5 if it alone is visible."""
    visible = visible_devices(kind, environment)
    index = visible.index(name_on_host) if name_on_host in visible else name_on_host
    return f"{kind}:{index}"
