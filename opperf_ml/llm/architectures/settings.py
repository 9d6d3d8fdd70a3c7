"""Reading what is not a plain size: sections, defaults, switches, and the longest context."""

import math
from collections.abc import Mapping
from typing import Any

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.config import ModelConfig, size
from opperf_ml.llm.refusals import NotCoveredError

OR_APPROXIMATE = "`approximate=True` prices the nearest that it has"
_MOST_POSITIONS = 2**63 - 1
_CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Configs with these give the context after scaling, and so do all of Gemma 3's.
_ALREADY_SCALED = ("llama3", "longrope", "su")


def section(config: ModelConfig, name: str) -> ModelConfig:
    """A JSON object within the config, which is empty if the config lacks it."""
    value = config.get(name) or {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"the config's {name} is {value!r:.60}; it must be a JSON object")
    return value


def with_defaults(config: ModelConfig, defaults: ModelConfig) -> dict[str, Any]:
    return {**defaults, **{name: value for name, value in config.items() if value is not None}}


def refuse_unless(config: ModelConfig, **followed: tuple[object, ...]) -> None:
    """Refuse each named setting that is given, and has none of the values that are followed."""
    for name, values in followed.items():
        value = config.get(name)
        if value is not None and value not in values:
            reason = f"the config sets {name} to {value!r:.60}, which the step model does not cover"
            raise NotCoveredError(reason, OR_APPROXIMATE)


def longest_context(config: ModelConfig) -> int | None:
    """The tokens that vLLM allows a request by default, or None if the config does not say."""
    stated = [size(config, name, 0, most=_MOST_POSITIONS) for name in _CONTEXT_SETTINGS]
    positions = min(filter(None, stated), default=None)
    if positions is None:
        return None
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    rope_type = rope.get("rope_type") or rope.get("type")
    factor = rope.get("factor")
    is_gemma3 = "gemma3" in f"{config.get('model_type')} {config.get('architectures')}".lower()
    if factor is None or rope_type in _ALREADY_SCALED or is_gemma3:
        return positions
    if not (isinstance(factor, int | float) and 0 < factor < _MOST_POSITIONS):
        raise ConfigError(f"the config's rope factor is {factor!r:.60}; it must be above 0")
    if rope_type == "yarn":
        positions = size(rope, "original_max_position_embeddings", positions, most=_MOST_POSITIONS)
    return math.ceil(positions * factor)
