"""The table of step times that vLLM-Ascend's dynamic batch scheduler reads.

For each number of decodes and their context, the scheduler takes the largest `chunk_size` whose
`cost` meets its limit.
"""

from typing import NamedTuple

from opperf_ml.step.step_model import StepModel

FILE_NAME = "profile_table.csv"

_CHUNK_SIZES = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_CONTEXTS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_MOST_DECODES = 255


class _Row(NamedTuple):
    """One step, under vLLM-Ascend's names for the columns."""

    chunk_size: int  # All the tokens of the step.
    p_len: int  # The tokens of one new prompt.
    d_num: int  # The number of decodes.
    ctx_len: int  # The context of each decode, with its new token.
    cost: float  # Milliseconds.


def profile_table(step: StepModel, quantile: float | None = None) -> dict[str, tuple[float, ...]]:
    """Return the table by column. With `quantile`, a cost is that quantile of the step's time."""
    rows = []
    for context in _CONTEXTS:
        for decodes in range(_MOST_DECODES + 1):
            rows += _rows(step, decodes, context, quantile)
    columns = zip(*rows, strict=True)
    return dict(zip(_Row._fields, columns, strict=True))


def _rows(step: StepModel, decodes: int, context: int, quantile: float | None) -> list[_Row]:
    """Price the decodes alone, and then with a prompt that fills up each larger chunk size."""

    def row(prompt_tokens: int) -> _Row:
        batch = [(1, context - 1)] * decodes
        if prompt_tokens:
            batch.append((prompt_tokens, 0))
        return _Row(
            chunk_size=decodes + prompt_tokens,
            p_len=prompt_tokens,
            d_num=decodes,
            ctx_len=context,
            cost=round(step.predict(batch, quantile=quantile) / 1000, 3),
        )

    alone = [row(prompt_tokens=0)] if decodes else []
    return alone + [row(size - decodes) for size in _CHUNK_SIZES if size > decodes]
