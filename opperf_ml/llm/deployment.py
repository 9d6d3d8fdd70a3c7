"""A model on a chip: how it is split, and in which types it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import ConfigError, ShapeError, UsageError
from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architectures import architecture
from opperf_ml.llm.architectures.parts import Architecture, GroupedAttention

_MOST_RANKS = 4096
_NAME_A_DTYPE = "say what it runs in with `dtype=`, such as bf16 or w8a8"


@dataclass(frozen=True)
class Deployment:
    model: Architecture
    hardware: Hardware
    tp: int
    ep: int
    dtype: str  # As it was asked for. The experts' weights have it.
    activations: str  # Also the type of the KV cache, the router and the LM head.

    @classmethod
    def of(cls, settings: Mapping[str, Any], hardware: Hardware, tp: int, ep: int, dtype: str | None) -> "Deployment":
        model = architecture(settings)
        try:
            tp, ep = Size("tp", most=_MOST_RANKS).encode(tp), Size("ep", most=_MOST_RANKS).encode(ep)
        except ShapeError as error:
            raise UsageError(str(error)) from None
        _check_split(model, tp, ep)
        plain = _stored_type(settings, hardware)
        weights = _spelled(dtype) if dtype else _quantised_type(settings) or plain
        if not DTYPES[weights].quantised:
            return cls(model, hardware, tp, ep, weights, weights)
        if hardware.fp16_tflops and not hardware.peak_flops_per_us(weights):
            raise UsageError(f"{hardware.name} has no {weights} arithmetic; {_NAME_A_DTYPE}")
        return cls(model, hardware, tp, ep, weights, "fp16" if plain == "fp16" else "bf16")

    @property
    def linear_dtype(self) -> str:
        """In a model with experts, only those are four bits wide."""
        if self.dtype == "w4a8":
            return "w8a8"
        return self.activations if self.dtype == "w4a16" and self.model.experts else self.dtype

    def share(self, size: int) -> int:
        """One device's part of a dimension that tensor parallelism splits."""
        return -(-size // self.tp)


def _spelled(dtype: Any) -> str:
    name = DTYPE.canonical(dtype)
    return "w8a8" if name == "int8" else name  # In a model, an int8 product always quantises its input first.


def _stored_type(settings: Mapping[str, Any], hardware: Hardware) -> str:
    stored = settings.get("torch_dtype") or settings.get("dtype")
    try:
        return _spelled(stored) if stored and hardware.vendor != "cpu" else hardware.default_dtype
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None


def _quantised_type(settings: Mapping[str, Any]) -> str | None:
    if label := settings.get("quantize"):  # Written by Ascend's msModelSlim.
        if str(label).lower() in ("w8a8", "w8a8_dynamic"):
            return "w8a8"
        raise ConfigError(f"the step model does not cover quantize {label!r:.60}; {_NAME_A_DTYPE}")
    scheme = settings.get("quantization_config")
    if not scheme:
        return None
    method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
    if method == "fp8" and isinstance(scheme, Mapping):
        return "fp8_block" if scheme.get("weight_block_size") else "fp8"
    raise ConfigError(f"the step model does not cover quant_method {method!r:.60}; {_NAME_A_DTYPE}")


def _check_split(model: Architecture, tp: int, ep: int) -> None:
    if model.heads % tp:
        raise UsageError(f"tp is {tp}; it must divide the model's {model.heads} attention heads")
    if isinstance(model.attention, GroupedAttention):
        kv_heads = model.attention.kv_heads
        if kv_heads % tp and tp % kv_heads:
            raise UsageError(f"tp is {tp}; it must be a divisor or a multiple of the model's {kv_heads} KV heads")
    if ep == 1:
        return
    if not model.experts:
        raise UsageError(f"ep is {ep}, but the model has no experts")
    if ep > model.experts.count:
        raise UsageError(f"ep is {ep}; it must be at most the model's {model.experts.count} experts")
    if tp % ep and ep % tp:
        raise UsageError(f"ep is {ep}; it must be a divisor or a multiple of tp ({tp})")
