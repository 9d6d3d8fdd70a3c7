"""The type that each kind of layer runs in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.dtypes import DTYPES, SPELLINGS
from opperf_ml.core.errors import ConfigError, ShapeError, UsageError
from opperf_ml.core.fields import DTYPE, Choice
from opperf_ml.hardware import Hardware
from opperf_ml.llm import quantization as checkpoints
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.quantization import EXPERTS, HEAD, NAME_A_DTYPE, PLAIN, STATIC

# In a model, an int8 product always quantises its input first.
_MODEL_DTYPE = Choice(
    "dtype", options=(*DTYPES, STATIC), spellings={**SPELLINGS, "int8": "w8a8", "i8": "w8a8"}
)
_CACHES = ("auto", "bf16", "fp16", "int8", "fp8")


class NoArithmeticError(UsageError):
    """The chip cannot multiply in a type of the weights."""


@dataclass(frozen=True)
class Precision:
    name: str  # Of most of the weights.
    activations: str  # Also that of the router, and of whatever is not quantised.
    cache: str
    default: str  # Of the linear layers of a kind that `by_kind` lacks.
    by_kind: Mapping[str, Mapping[str, int]]  # How many of the kind's weights have each type.
    scale_bits: float = 0.0  # For each quantised weight.

    @classmethod
    def of(
        cls, settings: ModelConfig, hardware: Hardware, has_experts: bool, dtype: Any, kv_dtype: Any
    ) -> "Precision":
        """A `dtype` overrides the checkpoint, unless it only names what the checkpoint is."""
        plain = _stored_type(settings, hardware)
        asked = _MODEL_DTYPE.canonical(dtype) if dtype and dtype != "auto" else None
        try:
            described = checkpoints.described_types(settings)
            own = _main_type(described) if described else checkpoints.declared_type(settings)
            described |= {kind: Counter([PLAIN]) for kind in checkpoints.ignored_kinds(settings)}
        except ConfigError:
            if not asked:
                raise
            described, own = {}, PLAIN
        name = asked or own or plain
        is_as_stored = name in (own or plain, own.replace(STATIC, "w8a8"))
        activations = (
            ("fp16" if plain == "fp16" else "bf16") if DTYPES[kernel_type(name)].quantised else name
        )
        default = activations if name == "w4a16" and has_experts else name.replace("w4a8", "w8a8")
        by_kind = {EXPERTS: {name: 1}, HEAD: {PLAIN: 1}, **(described if is_as_stored else {})}
        spelled = str(kv_dtype or "auto").removesuffix("_e5m2")
        cache = arguments.one_of("kv_dtype", SPELLINGS.get(spelled, spelled), _CACHES)
        if cache == "auto":
            cache = (is_as_stored and checkpoints.cache_type(settings)) or activations
        for used in {default, *(each for types in by_kind.values() for each in types if each)}:
            if (
                hardware.fp16_tflops
                and used != activations
                and not hardware.peak_flops_per_us(kernel_type(used))
            ):
                raise NoArithmeticError(f"{hardware.name} has no {used} arithmetic; {NAME_A_DTYPE}")
        return cls(
            name,
            activations,
            cache,
            default,
            by_kind,
            checkpoints.scale_bits(settings) * is_as_stored,
        )

    def split(self, kind: str, layers: int) -> Iterator[tuple[str, int]]:
        """How many of `layers` of this kind have each type."""
        types = self.by_kind.get(kind, {self.default: 1})
        counted, given = 0, 0
        for dtype, count in types.items():
            counted += count
            if share := round(layers * counted / sum(types.values())) - given:
                yield dtype or self.activations, share
            given += share


def kernel_type(dtype: str) -> str:
    """The `gemm` dtype that a type of layer runs."""
    return "int8" if dtype == STATIC else dtype


def _main_type(described: Mapping[str, Counter[str]]) -> str:
    counts = sum(described.values(), Counter[str]())
    return next((dtype for dtype, _ in counts.most_common() if dtype != PLAIN), PLAIN)


def _stored_type(settings: ModelConfig, hardware: Hardware) -> str:
    stored = settings.get("torch_dtype") or settings.get("dtype")
    try:
        return (
            DTYPE.canonical(stored).replace("int8", "w8a8")
            if stored and hardware.vendor != "cpu"
            else hardware.default_dtype
        )
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None
