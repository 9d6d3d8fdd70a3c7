"""The environment variables that hide a host's other devices from a process."""

from collections.abc import Mapping

_VARIABLES = {
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
}


def visible_devices(kind: str, environment: Mapping[str, str]) -> list[str]:
    """The host's own names of the devices, in the order in which torch numbers them. Empty if none is hidden."""
    listed = next(filter(None, map(environment.get, _VARIABLES[kind])), "")
    return listed.replace(",", " ").split()


def torch_device(kind: str, own_name: str, environment: Mapping[str, str]) -> str:
    visible = visible_devices(kind, environment)
    return f"{kind}:{visible.index(own_name) if own_name in visible else own_name}"
