"""The type that each kind of matrix, the activations and the KV cache run in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.dtypes import DTYPES, SPELLINGS
from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import DTYPE, Choice
from opperf_ml.hardware import Hardware
from opperf_ml.llm import quantization
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.quantization import EXPERTS, HEAD, NAME_A_DTYPE, PLAIN, STATIC_W8A8
from opperf_ml.llm.refusals import NoArithmeticError

# In a model, an int8 product always quantises its input first.
_MODEL_DTYPE = Choice(
    "dtype",
    options=(*DTYPES, STATIC_W8A8),
    spellings={**SPELLINGS, "int8": "w8a8", "i8": "w8a8"},
)
_CACHE_DTYPES = ("auto", "bf16", "fp16", "int8", "fp8")
_CACHE_SPELLINGS = {**SPELLINGS, "fp8_e5m2": "fp8", "float8_e5m2": "fp8"}
# Published checkpoints keep 4 bits for the experts. By the model's type and whether it has any,
# this is the type of its other matrices.
_BESIDE_EXPERTS = {("w4a8", True): "w8a8", ("w4a8", False): "w8a8", ("w4a16", True): PLAIN}


@dataclass(frozen=True)
class Precision:
    name: str  # The type of most of the weights.
    activations: str  # Also the type of the router, and of whatever is not quantised.
    cache: str
    default: str  # The type of a kind of matrix that `by_matrix` lacks.
    by_matrix: Mapping[str, Mapping[str, int]]  # How many of a kind's weights have each type.
    scale_bits: float = 0.0  # For each quantised weight.

    def layers_by_dtype(self, matrix: str, layers: int) -> Iterator[tuple[str, int]]:
        """Each type that a kind of matrix has, and in how many of `layers`."""
        counts = self.by_matrix.get(matrix, {self.default: 1})
        weights_so_far = 0
        layers_so_far = 0
        for dtype, count in counts.items():
            weights_so_far += count
            share = round(layers * weights_so_far / sum(counts.values())) - layers_so_far
            layers_so_far += share
            if share:
                yield dtype or self.activations, share

    def unquantised(self) -> "Precision":
        return replace(self, default=self.activations, by_matrix={})


class _Checkpoint(NamedTuple):
    dtype: str  # Of most of its quantised weights, or `PLAIN`.
    by_matrix: Mapping[str, Mapping[str, int]]


def read_precision(
    config: ModelConfig,
    hardware: Hardware,
    has_experts: bool,
    dtype: str | None,
    kv_dtype: str | None,
) -> Precision:
    """A `dtype` overrides the checkpoint, unless it only names what the checkpoint is."""
    plain = _plain_dtype(config, hardware)
    asked = _MODEL_DTYPE.canonical(dtype) if dtype and dtype != "auto" else None
    checkpoint = _read_checkpoint(config, is_needed=not asked)
    stored = checkpoint.dtype or plain
    name = asked or stored
    is_as_stored = name == stored or (name == "w8a8" and stored == STATIC_W8A8)
    activations = _activations_dtype(name, plain)
    by_matrix: dict[str, Mapping[str, int]] = {EXPERTS: {name: 1}, HEAD: {PLAIN: 1}}
    if is_as_stored:
        by_matrix.update(checkpoint.by_matrix)
    stored_cache = quantization.cache_dtype(config) if is_as_stored else PLAIN
    precision = Precision(
        name=name,
        activations=activations,
        cache=_asked_cache_dtype(kv_dtype) or stored_cache or activations,
        default=_BESIDE_EXPERTS.get((name, has_experts), name) or activations,
        by_matrix=by_matrix,
        scale_bits=quantization.scale_bits(config) if is_as_stored else 0.0,
    )
    _check_arithmetic(precision, hardware)
    return precision


def kernel_dtype(dtype: str) -> str:
    """The `gemm` dtype that a matrix of this type runs."""
    return "int8" if dtype == STATIC_W8A8 else dtype


def _read_checkpoint(config: ModelConfig, is_needed: bool) -> _Checkpoint:
    try:
        described = quantization.described_dtypes(config)
        dtype = _commonest_dtype(described) if described else quantization.declared_dtype(config)
        ignored = {matrix: {PLAIN: 1} for matrix in quantization.ignored_matrices(config)}
    except ConfigError:
        if is_needed:
            raise
        return _Checkpoint(PLAIN, {})
    return _Checkpoint(dtype, {**described, **ignored})


def _commonest_dtype(described: Mapping[str, Counter[str]]) -> str:
    counts = sum(described.values(), Counter[str]())
    return next((dtype for dtype, _ in counts.most_common() if dtype != PLAIN), PLAIN)


def _plain_dtype(config: ModelConfig, hardware: Hardware) -> str:
    """The type of whatever the checkpoint does not quantise."""
    stored = config.get("torch_dtype") or config.get("dtype")
    if not stored or hardware.vendor == "cpu":
        return hardware.default_dtype
    try:
        dtype = DTYPE.canonical(stored)
    except ShapeError as error:
        raise ConfigError(f"the config's {error}") from None
    return "w8a8" if dtype == "int8" else dtype


def _activations_dtype(weights: str, plain: str) -> str:
    if not DTYPES[kernel_dtype(weights)].quantised:
        return weights
    return "fp16" if plain == "fp16" else "bf16"


def _asked_cache_dtype(kv_dtype: str | None) -> str | None:
    spelled = kv_dtype or "auto"
    cache = arguments.one_of("kv_dtype", _CACHE_SPELLINGS.get(spelled, spelled), _CACHE_DTYPES)
    return None if cache == "auto" else cache


def _check_arithmetic(precision: Precision, hardware: Hardware) -> None:
    if not hardware.fp16_tflops:  # Its profile lists no peaks, so it rules out no type.
        return
    used = {precision.default}.union(*precision.by_matrix.values())
    for dtype in sorted(used - {PLAIN, precision.activations}):
        if not hardware.peak_flops_per_us(kernel_dtype(dtype)):
            raise NoArithmeticError(f"{hardware.name} has no {dtype} arithmetic", NAME_A_DTYPE)
