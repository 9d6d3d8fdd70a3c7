"""What the attention-like families share: a batch of equal requests.

Each request has `q_len` new tokens, over a context of `kv_len` tokens that includes them.
"""

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import sizes
from opperf_ml.ops.family import NO_RULE_BROKEN, Record, Rule

_FIELD_NAMES = ("batch", "q_len", "kv_len", "heads")
REQUEST_FIELDS = sizes(*_FIELD_NAMES)
# Where a row of codes holds the two lengths.
Q_LEN = _FIELD_NAMES.index("q_len")
KV_LEN = _FIELD_NAMES.index("kv_len")

LENGTH_RULE = Rule("kv_len", "at least q_len ({q_len}), because it includes the new tokens")

PHASES = ("decode", "prefill")
_DECODE = PHASES.index("decode")
_PREFILL = PHASES.index("prefill")
_MOST_DRAFT_TOKENS = assumed(8, "Speculative decoding seldom verifies more tokens at once.")


@jitable
def broken_length_rule(shape: Record) -> int:
    """The `broken_rule` of a family whose only rule is `LENGTH_RULE`."""
    return 0 if shape.kv_len < shape.q_len else NO_RULE_BROKEN


@jitable
def phase(shape: Record) -> int:
    """The index in `PHASES`, for a kernel that decodes only single tokens."""
    return _DECODE if shape.q_len == 1 else _PREFILL


@jitable
def paged_phase(shape: Record) -> int:
    """The index in `PHASES`, for a dense kernel.

    It verifies a few draft tokens the way it decodes one: by streaming the cache.
    """
    cached = shape.kv_len - shape.q_len
    verifies_drafts = shape.q_len <= _MOST_DRAFT_TOKENS < cached
    return _DECODE if shape.q_len == 1 or verifies_drafts else _PREFILL
