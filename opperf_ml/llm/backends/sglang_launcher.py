"""The commands that start SGLang 1.0."""

from collections.abc import Iterator

from opperf_ml.core.errors import UsageError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.backends.launcher import (
    DRAFT_MODEL,
    NETWORK_INTERFACE,
    Command,
    Handoff,
    Launch,
    Launcher,
    Layout,
    Process,
    Word,
    address_of,
)
from opperf_ml.llm.backends.vllm_ascend_launcher import hccl_environment

_API_PORT = 30000
_WORKERS_PORT = 20000
_BOOTSTRAP_PORT = 8998
_ASCEND_STORE_PORT = 24667
_PORT_SPACING = 300  # SGLang derives other ports from a server's own, a few hundred above it.
_GRAPH_MODES = ("none", "full_decode_only")
_DRAFT_ALGORITHMS = {"mtp": "NEXTN", "eagle3": "EAGLE3", "none": "NGRAM"}
_CACHE_DTYPES = {"fp8": "fp8_e4m3", "bf16": "bf16"}


class SglangLauncher(Launcher):
    def flags(self, launch: Launch) -> list[Word]:
        if launch.scheduler_settings is not None:
            raise UsageError("the scheduler that follows targets runs only in vLLM, not in SGLang")
        flags = [
            *_split_flags(launch.layout),
            *_limit_flags(launch),
            *self.dtype_flags(launch),
            *self.vendor_flags(launch),
            *_draft_flags(launch.layout),
            *_graph_flags(launch),
        ]
        checkpoint = launch.checkpoint
        if _has_other_cache(launch) and checkpoint.cache in _CACHE_DTYPES:
            flags += ["--kv-cache-dtype", _CACHE_DTYPES[checkpoint.cache]]
        if checkpoint.has_own_code:
            flags += ["--trust-remote-code"]
        return flags

    def command(
        self, model: Word, launch: Launch, process: Process, handoff: Handoff | None
    ) -> Command:
        words = ["python", "-m", "sglang.launch_server", "--model-path", model]
        words += [*self.flags(launch), *_node_flags(process)]
        environment = self.network_environment(process) if process.is_networked else {}
        if layers := launch.layout.pp_layers:
            environment["SGLANG_PP_LAYER_PARTITION"] = ",".join(map(str, layers))
        if handoff:
            words += ["--disaggregation-mode", handoff.role]
        if handoff and handoff.role == "prefill":
            words += ["--disaggregation-bootstrap-port", _BOOTSTRAP_PORT + process.port_offset]
        return Command(environment, words)

    def refusals(self, layout: Layout) -> Iterator[str]:
        if layout.dcp > 1 or layout.pcp > 1:
            yield "dcp and pcp are vLLM's ways of splitting a context, and SGLang's are not covered"
        if layout.graph_mode not in _GRAPH_MODES:
            modes = " or ".join(_GRAPH_MODES)
            yield f"the graph mode is {layout.graph_mode}; under SGLang it must be {modes}"
        if layout.routing and layout.routing.experts % layout.ep:
            yield f"ep is {layout.ep}; it must divide the model's {layout.routing.experts} experts"
        if layout.pp > 1 and layout.speculative_tokens:
            yield f"pp is {layout.pp}, and SGLang does not verify draft tokens in a pipeline"

    def handoff_refusals(self, prefill: Layout, decode: Layout) -> Iterator[str]:
        if prefill.tp % decode.tp and decode.tp % prefill.tp:
            yield f"the pools have tp {prefill.tp} and {decode.tp}, and one must divide the other"
        if decode.pp not in (1, prefill.pp):
            yield f"the decode pool has pp {decode.pp}; SGLang needs 1, or the prefill pool's"

    def handoff_note(self) -> str:
        return (
            "Split pools need Mooncake's transfer engine, and SGLang's router in front, started"
            " with --pd-disaggregation."
        )

    def notes(self, launch: Launch) -> Iterator[str]:
        cache = launch.checkpoint.cache
        if _has_other_cache(launch) and cache not in _CACHE_DTYPES:
            yield f"No flag gives SGLang the {cache} cache that was priced."
        if _sends_rows(launch.layout):
            yield "Sending tokens to the experts of other ranks needs the DeepEP library."

    def vendor_flags(self, launch: Launch) -> list[Word]:
        return ["--quantization", "fp8"] if self.quantises_as_it_loads(launch.checkpoint) else []

    def network_environment(self, process: Process) -> dict[str, Word]:
        return {"GLOO_SOCKET_IFNAME": NETWORK_INTERFACE, "NCCL_SOCKET_IFNAME": NETWORK_INTERFACE}


class SglangAscendLauncher(SglangLauncher):
    def command(
        self, model: Word, launch: Launch, process: Process, handoff: Handoff | None
    ) -> Command:
        environment, words = super().command(model, launch, process, handoff)
        if not handoff:
            return Command(environment, words)
        store = address_of(handoff.prefill_machine)._replace(
            before="tcp://", after=f":{_ASCEND_STORE_PORT}"
        )
        return Command(
            {**environment, "ASCEND_MF_STORE_URL": store},
            [*words, "--disaggregation-transfer-backend", "ascend"],
        )

    def handoff_note(self) -> str:
        return (
            "Split pools need Ascend's MemFabric transfer engine, and SGLang's router in front,"
            " started with --pd-disaggregation."
        )

    def vendor_flags(self, launch: Launch) -> list[Word]:
        flags: list[Word] = ["--device", "npu", "--attention-backend", "ascend"]
        if launch.checkpoint.runs_quantised and not launch.checkpoint.names_its_method:
            flags += ["--quantization", "modelslim"]
        return flags

    def network_environment(self, process: Process) -> dict[str, Word]:
        return hccl_environment(process)


def _ranks_in_step(layout: Layout) -> int:
    """SGLang counts ranks that share experts as one group, and divides its limits among them."""
    return layout.dp if layout.routing else 1


def _sends_rows(layout: Layout) -> bool:
    """DeepEP shares out the experts over all of a group's devices."""
    return bool(layout.routing and layout.routing.sends_rows)


def _has_other_cache(launch: Launch) -> bool:
    checkpoint = launch.checkpoint
    return checkpoint.cache != checkpoint.activations or bool(checkpoint.stored_cache)


def _split_flags(layout: Layout) -> list[Word]:
    flags: list[Word] = ["--tp-size", layout.tp * _ranks_in_step(layout)]
    ranks_flag = "--attn-dp-size" if layout.routing else "--dp-size"
    other_sizes = {"--pp-size": layout.pp, ranks_flag: layout.dp, "--ep-size": layout.ep}
    for flag, size in other_sizes.items():
        if size > 1:
            flags += [flag, size]
    if _ranks_in_step(layout) > 1:
        flags += ["--enable-dp-lm-head"]
    if _sends_rows(layout):
        flags += ["--moe-a2a-backend", "deepep"]
    return flags


def _limit_flags(launch: Launch) -> list[Word]:
    limits = launch.limits
    assert limits.max_requests and limits.max_batch_tokens and limits.max_request_tokens
    ranks = _ranks_in_step(launch.layout)
    chunk_tokens = -1 if limits.chunked_prefill is False else limits.max_batch_tokens * ranks
    flags: list[Word] = ["--max-running-requests", limits.max_requests * ranks]
    flags += ["--chunked-prefill-size", chunk_tokens]
    flags += ["--max-prefill-tokens", limits.max_batch_tokens]
    flags += ["--context-length", limits.max_request_tokens]
    flags += ["--mem-fraction-static", launch.resident_share]
    if limits.block_tokens:
        flags += ["--page-size", limits.block_tokens]
    if limits.prefix_caching is False:
        flags += ["--disable-radix-cache"]
    if limits.async_scheduling is False:
        flags += ["--disable-overlap-schedule"]
    return flags


def _draft_flags(layout: Layout) -> list[Word]:
    if not layout.speculative_tokens:
        return []
    flags: list[Word] = ["--speculative-algorithm", _DRAFT_ALGORITHMS[layout.draft]]
    if layout.draft == "eagle3":
        flags += ["--speculative-draft-model-path", DRAFT_MODEL]
    if layout.draft != "none":
        flags += ["--speculative-num-steps", layout.speculative_tokens]
        flags += ["--speculative-eagle-topk", 1]
    return [*flags, "--speculative-num-draft-tokens", 1 + layout.speculative_tokens]


def _graph_flags(launch: Launch) -> list[Word]:
    """SGLang counts a graph's size in requests. Its steps with a prompt are priced as eager."""
    flags: list[Word] = ["--disable-prefill-cuda-graph"]
    if not launch.capture_sizes:
        return [*flags, "--disable-decode-cuda-graph"]
    decode_tokens = 1 + launch.layout.speculative_tokens
    requests = {ceil_div(size, decode_tokens) for size in launch.capture_sizes}
    return [*flags, "--cuda-graph-bs-decode", *sorted(requests)]


def _node_flags(process: Process) -> list[Word]:
    offset = _PORT_SPACING * process.port_offset
    flags: list[Word] = ["--port", _API_PORT + offset]
    if process.is_networked:
        flags += ["--host", address_of(process.machine)]
    if process.nodes > 1:
        head = address_of(process.head_machine)._replace(after=f":{_WORKERS_PORT + offset}")
        flags += ["--nnodes", process.nodes, "--node-rank", process.node_rank]
        flags += ["--dist-init-addr", head]
    return flags
