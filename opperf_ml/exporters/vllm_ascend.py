"""The cost table that vLLM-Ascend's dynamic batch scheduler reads.

For each decode context and count, the scheduler takes the largest `chunk_size` whose `cost` meets its limit.
"""

from opperf_ml.step.step_model import StepModel

FILE_NAME = "profile_table.csv"

_COLUMNS = ("chunk_size", "p_len", "d_num", "ctx_len", "cost")
_CHUNKS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_CONTEXTS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_MOST_DECODES = 255


def profile_table(step: StepModel, quantile: float | None = None) -> dict[str, tuple[float, ...]]:
    """Steps of `d_num` decodes at context `ctx_len` and one new prompt of `p_len` tokens; `cost` is milliseconds."""
    rows = []
    for context in _CONTEXTS:
        for decodes in range(_MOST_DECODES + 1):
            running = [(1, context - 1)] * decodes
            for chunk in (decodes, *(each for each in _CHUNKS if each > decodes)):
                if chunk:
                    batch = [*running, (chunk - decodes, 0)] if chunk > decodes else running
                    cost_ms = round(step.predict(batch, quantile=quantile) / 1000, 3)
                    rows.append((chunk, chunk - decodes, decodes, context, cost_ms))
    return dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
