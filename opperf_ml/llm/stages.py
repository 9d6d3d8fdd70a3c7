"""Pipeline parallelism: a model's layers, cut into stages that run one after another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.architecture import Architecture, Layer


@dataclass(frozen=True)
class Stage:
    number: int  # From 0.
    layers: range  # Of `Architecture.layers`.
    is_last: bool  # It has the LM head and any draft.

    @property
    def is_first(self) -> bool:
        """It has the embedding and any encoder."""
        return self.number == 0

    def layer_counts(self, model: Architecture) -> Counter[Layer]:
        return Counter(model.layers[index] for index in self.layers)


def cut_into_stages(layers: int, pp: int, sizes: Sequence[int] | None) -> tuple[Stage, ...]:
    """`sizes` gives each stage's layers, as VLLM_PP_LAYER_PARTITION does."""
    if pp > layers:
        raise UsageError(f"pp is {pp}; it must be at most the model's {layers} layers")
    if sizes is None:
        sizes = _even_sizes(layers, pp)
    if len(sizes) != pp or sum(sizes) != layers:
        raise UsageError(
            f"`pp_layers=` is {list(sizes)!r:.60}; it must have a number for each stage (pp is"
            f" {pp}), and they must add up to the model's {layers} layers"
        )
    bounds = pairwise(accumulate(sizes, initial=0))
    return tuple(
        Stage(number, range(start, stop), is_last=stop == layers)
        for number, (start, stop) in enumerate(bounds)
    )


def _even_sizes(layers: int, pp: int) -> list[int]:
    """As in vLLM, layers that are left over go to the stages just before the last."""
    each, left_over = divmod(layers, pp)
    return [each] * (pp - 1 - left_over) + [each + 1] * left_over + [each]
