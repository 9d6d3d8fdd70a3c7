"""The commands that start vLLM-Ascend, where they differ from vLLM's."""

from collections.abc import Iterator
from typing import Any

from opperf_ml.core.constants import documented
from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.llm.backends import memory_rules
from opperf_ml.llm.backends.launcher import (
    NETWORK_INTERFACE,
    Handoff,
    Launch,
    Layout,
    Process,
    Word,
    address_of,
    compact_json,
)
from opperf_ml.llm.backends.vllm_launcher import VllmLauncher

MC2_TOKENS = documented(512, "vLLM-Ascend's limit on MC2's capacity where it captures no graph.")
_HCCL_BUFFER_MIB = documented(200, "The default of HCCL_BUFFSIZE.")
_ROW_ALIGNMENT = documented(512, "CANN's MC2 kernels start each row at a multiple of these bytes.")
_ROW_HEADER_BYTES = documented(44, "A row that MC2 dispatches carries its scale and its origin.")
_BUFFER_STEP_MIB = 100
_FLOAT16_GENERATIONS = ("310P",)
_MOONCAKE_PORT = 36000  # Its transport takes ports below this one at random.


class VllmAscendLauncher(VllmLauncher):
    def only_dtype(self, hardware: Hardware) -> str | None:
        return "fp16" if hardware.generation in _FLOAT16_GENERATIONS else None

    def refusals(self, layout: Layout) -> Iterator[str]:
        yield from super().refusals(layout)
        if layout.routing and layout.routing.experts % layout.ep:
            yield f"ep is {layout.ep}; it must divide the model's {layout.routing.experts} experts"

    def handoff_refusals(self, prefill: Layout, decode: Layout) -> Iterator[str]:
        if prefill.tp % decode.tp:
            yield (
                f"the prefill pool has tp {prefill.tp}, and vLLM-Ascend's Mooncake connector needs"
                f" a multiple of the decode pool's {decode.tp}"
            )
        if decode.pp > 1:
            yield "vLLM-Ascend's Mooncake connector passes no cache to a pipeline"

    def handoff_note(self) -> str:
        return (
            "Split pools need Mooncake's transfer engine, and a proxy in front, such as"
            " load_balance_proxy_server_example.py among vLLM-Ascend's examples."
        )

    def notes(self, launch: Launch) -> Iterator[str]:
        checkpoint = launch.checkpoint
        if _needs_cache_scales(launch) and not checkpoint.has_indexer:
            yield (
                "An int8 cache needs another checkpoint: one that msModelSlim has given scales for"
                " its cache. No flag turns it on."
            )
        if unpriced_gib := _unpriced_buffer_gib(launch):
            yield (
                f"HCCL_BUFFSIZE takes about {unpriced_gib:.1f} GiB more of each device than was"
                " priced, and vLLM takes that from the cache."
            )

    def environment(self, launch: Launch) -> dict[str, Word]:
        environment = super().environment(launch)
        if (buffer_mib := _buffer_mib(launch)) > _HCCL_BUFFER_MIB:
            environment["HCCL_BUFFSIZE"] = buffer_mib
        return environment

    def network_environment(self, process: Process) -> dict[str, Word]:
        return {"VLLM_HOST_IP": address_of(process.machine), **hccl_environment(process)}

    def quantisation_flags(self, launch: Launch) -> list[Word]:
        """The method `ascend` is that of msModelSlim's checkpoints, whose configs name none."""
        checkpoint = launch.checkpoint
        is_modelslims = checkpoint.runs_quantised and not checkpoint.names_its_method
        return ["--quantization", "ascend"] if is_modelslims else []

    def cache_flags(self, launch: Launch) -> list[Word]:
        checkpoint = launch.checkpoint
        if _needs_cache_scales(launch) and checkpoint.has_indexer:
            return ["--additional-config", compact_json({"enable_sparse_sfa_c8": True})]
        if checkpoint.cache in ("int8", checkpoint.stored_cache or checkpoint.activations):
            return []
        return super().cache_flags(launch)

    def connector(self, handoff: Handoff) -> dict[str, Any]:
        return {
            "kv_connector": "MooncakeConnectorV1",
            "kv_port": _MOONCAKE_PORT + handoff.port_offset,
            "kv_connector_extra_config": {
                "prefill": _connector_sizes(handoff.prefill),
                "decode": _connector_sizes(handoff.decode),
            },
        }

    def connector_environment(self, process: Process, handoff: Handoff) -> dict[str, Word]:
        return {}


def hccl_environment(process: Process) -> dict[str, Word]:
    return {
        "HCCL_IF_IP": address_of(process.machine),
        "HCCL_SOCKET_IFNAME": NETWORK_INTERFACE,
        "GLOO_SOCKET_IFNAME": NETWORK_INTERFACE,
        "TP_SOCKET_IFNAME": NETWORK_INTERFACE,
    }


def _needs_cache_scales(launch: Launch) -> bool:
    return launch.checkpoint.cache == "int8" != launch.checkpoint.stored_cache


def _connector_sizes(layout: Layout) -> dict[str, Any]:
    sizes: dict[str, Any] = {"dp_size": layout.dp, "tp_size": layout.tp}
    if layout.pp > 1:
        sizes["pp_size"] = layout.pp
    if layout.pp_layers:
        sizes["pp_layer_partition"] = ",".join(map(str, layout.pp_layers))
    return sizes


def _buffer_mib(launch: Launch) -> int:
    """The HCCL buffer below which MC2's kernels refuse to run, by the formula in their message.

    It has room, twice over, for all of a device's tokens to come from every device to each expert.
    """
    layout = launch.layout
    routing = layout.routing
    if not (routing and routing.sends_rows):
        return 0
    full_batch = (launch.limits.max_requests or 0) * (1 + layout.speculative_tokens)
    capacity_tokens = max(launch.capture_sizes, default=min(full_batch, MC2_TOKENS))
    dispatched_bytes = next_multiple(2 * routing.hidden + _ROW_HEADER_BYTES, _ROW_ALIGNMENT)
    combined_bytes = next_multiple(2 * routing.hidden, _ROW_ALIGNMENT)
    token_bytes = routing.experts * dispatched_bytes + routing.topk * combined_bytes
    needed_bytes = 2 * ceil_div(capacity_tokens, layout.tp) * token_bytes
    return next_multiple(needed_bytes // MIB + 1, _BUFFER_STEP_MIB)


def _unpriced_buffer_gib(launch: Launch) -> float:
    """HCCL holds an input and an output buffer of that size."""
    priced_gib = memory_rules.VLLM_ASCEND.costs.dispatch_gib + memory_rules.GROUP_MIB * MIB / GIB
    return max(round(2 * _buffer_mib(launch) * MIB / GIB - priced_gib, 1), 0)
