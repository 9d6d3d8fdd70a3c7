"""The commands that start vLLM."""

from collections.abc import Iterator
from typing import Any

from opperf_ml.llm.backends.launcher import (
    DRAFT_MODEL,
    NETWORK_INTERFACE,
    TORCH_DTYPES,
    Command,
    Handoff,
    Launch,
    Launcher,
    Layout,
    Process,
    Word,
    address_of,
    compact_json,
)

_API_PORT = 8000
_RANKS_PORT = 13300  # Where the data-parallel ranks of other machines find the head.
_WORKERS_PORT = 13400  # The same for the workers of one rank.
_NIXL_PORT = 14600
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_SCHEDULER = "opperf_ml.engines.vllm.Scheduler"
_SCHEDULER_VARIABLE = "OPPERF_ML_SCHEDULER"
_CACHE_DTYPES = {**TORCH_DTYPES, "fp8": "fp8", "int8": "int8_per_token_head"}


class VllmLauncher(Launcher):
    def flags(self, launch: Launch) -> list[Word]:
        flags = [
            *_split_flags(launch.layout),
            *_limit_flags(launch),
            *self.dtype_flags(launch),
            *self.quantisation_flags(launch),
            *self.cache_flags(launch),
            *_draft_flags(launch.layout),
            *_graph_flags(launch),
        ]
        if launch.checkpoint.has_own_code:
            flags += ["--trust-remote-code"]
        if launch.scheduler_settings is not None:
            flags += ["--scheduler-cls", _SCHEDULER]
        return flags

    def command(
        self, model: Word, launch: Launch, process: Process, handoff: Handoff | None
    ) -> Command:
        words = ["vllm", "serve", model, *self.flags(launch), *_node_flags(launch.layout, process)]
        environment = self.environment(launch)
        if process.is_networked:
            environment |= self.network_environment(process)
        if handoff:
            transfer = {
                "kv_role": _KV_ROLES[handoff.role],
                "engine_id": f"{handoff.role}-{handoff.server}",
            }
            words += ["--kv-transfer-config", compact_json(self.connector(handoff) | transfer)]
            environment |= self.connector_environment(process, handoff)
        return Command(environment, words)

    def refusals(self, layout: Layout) -> Iterator[str]:
        devices = layout.tp * layout.pcp * layout.dp
        if layout.ep not in (1, devices):
            yield (
                f"ep is {layout.ep}, and vLLM shares out experts over all {devices} devices of a"
                " stage or over none"
            )
        if layout.pp > 1 and layout.draft != "none":
            yield f"pp is {layout.pp}, and vLLM 0.23 has no pipeline for an {layout.draft} draft"

    def handoff_refusals(self, prefill: Layout, decode: Layout) -> Iterator[str]:
        if prefill.tp % decode.tp and decode.tp % prefill.tp:
            yield f"the pools have tp {prefill.tp} and {decode.tp}, and one must divide the other"
        if max(prefill.pp, decode.pp) > 1:
            yield "vLLM 0.23's NixlConnector passes no cache to or from a pipeline"

    def handoff_note(self) -> str:
        return (
            "Split pools need the nixl package, and a proxy in front that sends each request to a"
            " prefill server and then, with the kv_transfer_params of its answer, to a decode"
            " server."
        )

    def environment(self, launch: Launch) -> dict[str, Word]:
        environment: dict[str, Word] = {}
        if layers := launch.layout.pp_layers:
            environment["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, layers))
        if launch.scheduler_settings is not None:
            environment[_SCHEDULER_VARIABLE] = compact_json(dict(launch.scheduler_settings))
        return environment

    def network_environment(self, process: Process) -> dict[str, Word]:
        return {
            "VLLM_HOST_IP": address_of(process.machine),
            "GLOO_SOCKET_IFNAME": NETWORK_INTERFACE,
            "NCCL_SOCKET_IFNAME": NETWORK_INTERFACE,
        }

    def quantisation_flags(self, launch: Launch) -> list[Word]:
        """vLLM finds a checkpoint's own method, and refuses to be told another."""
        return ["--quantization", "fp8"] if self.quantises_as_it_loads(launch.checkpoint) else []

    def cache_flags(self, launch: Launch) -> list[Word]:
        checkpoint = launch.checkpoint
        # Under sparse attention, vLLM may choose an fp8 cache by itself.
        is_usual = not (checkpoint.stored_cache or checkpoint.has_indexer)
        if is_usual and checkpoint.cache == checkpoint.activations:
            return []
        return ["--kv-cache-dtype", _CACHE_DTYPES[checkpoint.cache]]

    def connector(self, handoff: Handoff) -> dict[str, Any]:
        return {"kv_connector": "NixlConnector"}

    def connector_environment(self, process: Process, handoff: Handoff) -> dict[str, Word]:
        environment: dict[str, Word] = {}
        if process.is_networked:
            environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = address_of(process.machine)
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = _NIXL_PORT + handoff.port_offset
        return environment


def _split_flags(layout: Layout) -> list[Word]:
    flags: list[Word] = ["--tensor-parallel-size", layout.tp]
    other_sizes = {
        "--pipeline-parallel-size": layout.pp,
        "--decode-context-parallel-size": layout.dcp,
        "--prefill-context-parallel-size": layout.pcp,
        "--data-parallel-size": layout.dp,
    }
    for flag, size in other_sizes.items():
        if size > 1:
            flags += [flag, size]
    if layout.ep > 1:
        flags += ["--enable-expert-parallel"]
    return flags


def _limit_flags(launch: Launch) -> list[Word]:
    limits = launch.limits
    numbers = {
        "--max-num-seqs": limits.max_requests,
        "--max-num-batched-tokens": limits.max_batch_tokens,
        "--max-model-len": limits.max_request_tokens,
        "--gpu-memory-utilization": limits.memory_share,
        "--block-size": limits.block_tokens,
    }
    switches = {
        "enable-prefix-caching": limits.prefix_caching,
        "enable-chunked-prefill": limits.chunked_prefill,
        "async-scheduling": limits.async_scheduling,
    }
    flags: list[Word] = []
    for flag, number in numbers.items():
        if number is not None:
            flags += [flag, number]
    for name, is_on in switches.items():
        if is_on is not None:
            flags += [f"--{name}" if is_on else f"--no-{name}"]
    return flags


def _draft_flags(layout: Layout) -> list[Word]:
    if not layout.speculative_tokens:
        return []
    method = "ngram" if layout.draft == "none" else layout.draft
    settings = {"method": method, "num_speculative_tokens": layout.speculative_tokens}
    if method != "eagle3":
        return ["--speculative-config", compact_json(settings)]
    before, _, after = compact_json({**settings, "model": "?"}).partition("?")
    return ["--speculative-config", DRAFT_MODEL._replace(before=before, after=after)]


def _graph_flags(launch: Launch) -> list[Word]:
    """--enforce-eager would turn off the compiler too, and with it the fusions that were priced."""
    if launch.layout.graph_mode is None:
        return []
    settings: dict[str, Any] = {"cudagraph_mode": launch.layout.graph_mode.upper()}
    if launch.capture_sizes:
        settings["cudagraph_capture_sizes"] = launch.capture_sizes
    return ["--compilation-config", compact_json(settings)]


def _node_flags(layout: Layout, process: Process) -> list[Word]:
    """Only the head takes requests. It passes them on to the ranks on other machines."""
    is_head = process.node_rank == 0
    head = address_of(process.head_machine)
    flags: list[Word] = ["--port", _API_PORT + process.port_offset] if is_head else ["--headless"]
    if process.nodes == 1:
        return flags
    if layout.dp > 1:
        flags += ["--data-parallel-address", head]
        flags += ["--data-parallel-rpc-port", _RANKS_PORT + process.port_offset]
    ranks_span_machines = process.nodes > layout.dp
    if ranks_span_machines:
        flags += ["--nnodes", process.nodes, "--node-rank", process.node_rank]
        return [*flags, "--master-addr", head, "--master-port", _WORKERS_PORT + process.port_offset]
    local_ranks = layout.dp // process.nodes
    flags += ["--data-parallel-size-local", local_ranks]
    if not is_head:
        flags += ["--data-parallel-start-rank", process.node_rank * local_ranks]
    return flags
