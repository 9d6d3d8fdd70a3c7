"""What the attention-like families share: a batch of requests, each with new tokens over a longer context."""

from typing import Any

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import sizes
from opperf_ml.ops.family import Rule

REQUEST_FIELDS = sizes("batch", "q_len", "kv_len", "heads")
Q_LEN, KV_LEN = 1, 2  # Their places.
LENGTH_RULE = Rule("kv_len", "at least q_len ({q_len}), because it includes the new tokens")
_MOST_DRAFT_TOKENS = 8
PHASES = ("decode", "prefill")


@jitable
def broken_length_rule(s: Any) -> int:
    return 0 if s.kv_len < s.q_len else -1


@jitable
def phase(s: Any) -> int:
    return 0 if s.q_len == 1 else 1


@jitable
def paged_phase(s: Any) -> int:
    """Dense kernels verify a few draft tokens the way they decode one: by streaming the cache."""
    return 0 if s.q_len == 1 or s.q_len <= _MOST_DRAFT_TOKENS < s.kv_len - s.q_len else 1
