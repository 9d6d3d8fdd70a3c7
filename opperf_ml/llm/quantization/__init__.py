"""How a checkpoint stores each of its matrices.

Every tool that quantises has its own way to say what it did. `schemes` turns each into one form, a
list of `rules`, which are asked about the `matrices` of each layer. `listings` reads the files that
name every tensor.
"""

from opperf_ml.llm.quantization.matrices import (
    DOWN,
    EXPERTS,
    HEAD,
    INDEXER_QUERY,
    LINEAR_IN,
    LINEAR_OUT,
    MIXER_IN,
    MIXER_OUT,
    QUERY_UP,
    SHARED_DOWN,
    SHARED_UP,
    UP,
)
from opperf_ml.llm.quantization.storage import STATIC_W8A8, Storage

__all__ = [
    "DOWN",
    "EXPERTS",
    "HEAD",
    "INDEXER_QUERY",
    "LINEAR_IN",
    "LINEAR_OUT",
    "MIXER_IN",
    "MIXER_OUT",
    "QUERY_UP",
    "SHARED_DOWN",
    "SHARED_UP",
    "STATIC_W8A8",
    "UP",
    "Storage",
]
