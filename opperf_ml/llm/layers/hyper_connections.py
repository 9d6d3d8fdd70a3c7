"""DeepSeek-V4's hyper-connections, which keep several residual streams in place of one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.experts import Experts
from opperf_ml.llm.operator import Operator


def hyper_connected(
    build: OperatorBuilder, streams: int, sublayer: Iterable[Operator]
) -> Iterator[Operator]:
    """A sublayer's operators, between those that blend the streams into its input and back.

    Each token works out its own weights: one from and one to each stream, and one for each pair.
    """
    width = streams * build.hidden
    yield build.product("hyper-connection weights", streams * (2 + streams), width)
    # A copy reads and writes its width, so these widths are half of all that is moved.
    yield build.copy("hyper-connection input", (width + build.hidden) // 2)
    yield from sublayer
    yield build.copy("hyper-connection output", (2 * width + build.hidden) // 2)


@dataclass(frozen=True)
class HyperConnectedExperts(Experts):
    """A hash-routed layer is one too. It looks its experts up by the token, but still runs the
    router to weigh them."""

    streams: int = 1

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        return hyper_connected(build, self.streams, super().operators(build))
