"""Which graphs vLLM captures for a launch line."""

from dataclasses import dataclass

from opperf_ml.core.constants import documented
from opperf_ml.core.rounding import next_multiple
from opperf_ml.hardware import Hardware
from opperf_ml.llm.graphs import GRAPH_MODES, Replay
from opperf_ml.llm.launch.flags import Flags, refusal
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.options import MOST_CAPTURED_TOKENS, DeploymentOptions

_DEFAULT_REQUESTS = documented(256, "The least that vLLM's max_num_seqs defaults to on a device.")
_DEFAULT_LARGEST = documented(512, "vLLM's limit on its largest graph, unless it is told another.")
_GPU_HEADROOM = documented(
    2, "On a GPU, vLLM captures up to twice the tokens of a full batch; vLLM-Ascend, up to once."
)
_MODES_OF_LEVELS = {0: "none", 1: "piecewise"}


@dataclass(frozen=True)
class AskedSizes:
    """What a line says of the sizes to capture. Each is None if it says nothing."""

    sizes: list[int] | None
    largest: int | None

    @classmethod
    def of(cls, flags: Flags) -> "AskedSizes":
        return cls(
            sizes=flags.wholes(
                "--cudagraph-capture-sizes", "--compilation-config.cudagraph_capture_sizes"
            ),
            largest=flags.whole(
                "--max-cudagraph-capture-size", "--compilation-config.max_cudagraph_capture_size"
            ),
        )

    def notes(self) -> list[str]:
        if max(self.sizes or [self.largest or 0]) <= MOST_CAPTURED_TOKENS:
            return []
        return [f"graphs of over {MOST_CAPTURED_TOKENS:,} tokens are taken not to be captured"]

    def captured(
        self, hardware: Hardware, options: DeploymentOptions, limits: ServerLimits
    ) -> tuple[int, ...]:
        if hardware.vendor == "cpu":
            return ()
        decode_tokens = 1 + options.speculative_tokens
        budget = limits.max_batch_tokens or MOST_CAPTURED_TOKENS + 1
        most = min(budget, MOST_CAPTURED_TOKENS)
        if self.sizes:
            sizes = [size for size in self.sizes if size <= most]
        else:
            largest = self.largest or _default_largest(hardware, limits, decode_tokens)
            sizes = _grid(min(largest, most), budget)
        replays = GRAPH_MODES[options.graph_mode or "full_and_piecewise"]
        if replays.decodes is not Replay.WHOLE:
            return tuple(sizes)
        # A whole graph holds whole decodes, and rounding up may not make the largest one larger.
        rounded = {next_multiple(size, decode_tokens) for size in sizes}
        return tuple(size for size in rounded if size <= max(*sizes, decode_tokens))


def graph_mode(flags: Flags) -> tuple[str | None, list[str]]:
    """The mode, or None for the engine's own; and what had to be assumed."""
    asked = flags.text("--compilation-config.cudagraph_mode")
    if asked and asked.lower() not in GRAPH_MODES:
        raise refusal("cudagraph_mode", asked, f"one of {', '.join(GRAPH_MODES).upper()}")
    level = flags.whole("--optimization-level")
    compiler = flags.take("--compilation-config.mode", "--compilation-config.level")
    if compiler in (0, "0", "none", "NONE"):
        level = 0
    if flags.switch("--enforce-eager"):
        return "none", []
    if level is None:
        return asked, []
    notes = []
    if level == 0:
        notes.append("the model is not compiled, but its kernels are taken to be fused as usual")
    return asked or _MODES_OF_LEVELS.get(level), notes


def _default_largest(hardware: Hardware, limits: ServerLimits, decode_tokens: int) -> int:
    full_batch = (limits.max_requests or _DEFAULT_REQUESTS) * decode_tokens
    headroom = 1 if hardware.vendor == "ascend" else _GPU_HEADROOM
    return min(full_batch * headroom, _DEFAULT_LARGEST)


def _grid(largest: int, budget: int) -> list[int]:
    """A `largest` that is off the grid gets no graph, unless it is the token budget."""
    grid = [1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16), budget]
    return [size for size in grid if size <= largest]
