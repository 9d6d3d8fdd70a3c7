"""The type that each matrix, the activations and the KV cache run in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opperf_ml.core import arguments
from opperf_ml.core.dtypes import DTYPES, SPELLINGS
from opperf_ml.core.errors import ConfigError, ShapeError
from opperf_ml.core.fields import DTYPE, Choice
from opperf_ml.hardware import Hardware
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.quantization.matrices import (
    HEAD,
    KINDS_BESIDE_EXPERTS,
    LAYER_KINDS,
    Naming,
    Place,
)
from opperf_ml.llm.quantization.rules import Scheme, as_usual
from opperf_ml.llm.quantization.schemes import read_scheme
from opperf_ml.llm.quantization.storage import (
    NAME_A_DTYPE,
    PLAIN,
    STATIC_W8A8,
    Storage,
    usual_storage,
)
from opperf_ml.llm.refusals import NoArithmeticError, reason_of

# In a model, an int8 product always quantises its input first.
_MODEL_DTYPE = Choice(
    "dtype",
    options=(*DTYPES, STATIC_W8A8),
    spellings={**SPELLINGS, "int8": "w8a8", "i8": "w8a8"},
)
_CACHE_DTYPES = ("auto", "bf16", "fp16", "int8", "fp8")
_CACHE_SPELLINGS = {**SPELLINGS, "fp8_e5m2": "fp8", "float8_e5m2": "fp8"}
# What may stand in for a type that the chip lacks, the nearest first, with weights as wide.
_NEAREST_DTYPES = {
    "fp8": ("w8a8", "w8a16"),
    "fp8_block": ("w8a8", "w8a16"),
    "mxfp8": ("fp8_block", "w8a8", "w8a16"),
    "w8a8": ("fp8", "w8a16"),
    STATIC_W8A8: ("fp8", "w8a16"),
    "w4a8": ("w4a16",),
    "w4a4": ("mxfp4", "w4a8", "w4a16"),
    "mxfp4": ("w4a16",),
    "nvfp4": ("mxfp4", "w4a16"),
}


@dataclass(frozen=True)
class Precision:
    name: str  # The type of most of the weights.
    activations: str  # Also the type of the router, and of whatever is not quantised.
    cache: str
    storages: Mapping[Place, Storage]  # Of the matrices that are quantised.
    assumptions: tuple[str, ...] = ()

    def storage(self, matrix: str, layer: int) -> Storage:
        """How a kind of matrix is stored in a layer. The head is in the layer after the last."""
        return self.storages.get(Place(matrix, layer), Storage(self.activations))

    def of_layer(self, layer: int) -> tuple[Storage, ...]:
        """Two layers are quantised alike if this is equal for both."""
        return tuple(self.storage(matrix, layer) for matrix in LAYER_KINDS)

    def unquantised(self) -> "Precision":
        return replace(self, storages={})


def read_precision(
    config: ModelConfig,
    hardware: Hardware,
    options: DeploymentOptions,
    *,
    layers: int,
    has_experts: bool,
) -> Precision:
    """A `dtype` overrides the checkpoint, unless it only names what the checkpoint is."""
    model = _Model(config, layers, has_experts)
    asked = None if options.dtype in (None, "", "auto") else _MODEL_DTYPE.canonical(options.dtype)
    try:
        plain = _plain_dtype(config, hardware)
    except ConfigError as refusal:
        if not options.approximate:
            raise
        precision = model.in_dtype(asked or hardware.default_dtype, hardware.default_dtype)
        precision = _having_guessed(precision, refusal)
    else:
        precision = _chosen_precision(model, asked, plain, options.approximate)
    precision = _within_arithmetic(precision, hardware, options.approximate)
    return replace(precision, cache=_asked_cache_dtype(options.kv_dtype) or precision.cache)


def kernel_dtype(dtype: str) -> str:
    """The `gemm` dtype that a matrix of this type runs."""
    return "int8" if dtype == STATIC_W8A8 else dtype


class _Model:
    """A model's matrices, to which a scheme can be applied."""

    def __init__(self, config: ModelConfig, layers: int, has_experts: bool) -> None:
        self._config = config
        self._layers = layers
        self._has_experts = has_experts
        self._kinds = LAYER_KINDS if has_experts else KINDS_BESIDE_EXPERTS
        self._naming = Naming(config, layers)

    def as_stored(self, plain: str) -> Precision:
        scheme = read_scheme(self._config, self._naming, self._has_experts)
        if not scheme.rules:
            precision = self.in_dtype(plain, plain)
            return replace(precision, cache=scheme.cache or precision.cache)
        storages = self._quantised(scheme)
        name = self._main_dtype(storages) or plain
        activations = _activations_dtype(name, plain)
        return Precision(
            name, activations, scheme.cache or activations, storages, scheme.assumptions
        )

    def in_dtype(self, dtype: str, plain: str) -> Precision:
        activations = _activations_dtype(dtype, plain)
        storages = {}
        if dtype != activations:
            storages = self._quantised(Scheme(as_usual(usual_storage(dtype), self._has_experts)))
        return Precision(dtype, activations, activations, storages)

    def _quantised(self, scheme: Scheme) -> dict[Place, Storage]:
        places = [Place(kind, layer) for kind in self._kinds for layer in range(self._layers + 1)]
        places.append(Place(HEAD, self._layers))
        storages = {place: scheme.storage_of(self._naming.matrix(place)) for place in places}
        return {place: storage for place, storage in storages.items() if storage != PLAIN}

    def _main_dtype(self, storages: Mapping[Place, Storage]) -> str | None:
        """The commonest type of the heaviest kind of matrix that is quantised."""
        for kind in self._kinds:
            places = [Place(kind, layer) for layer in range(self._layers)]
            counts = Counter(storages[place].dtype for place in places if place in storages)
            if counts:
                return max(counts, key=counts.__getitem__)
        return None


def _chosen_precision(model: _Model, asked: str | None, plain: str, approximate: bool) -> Precision:
    try:
        stored = model.as_stored(plain)
    except ConfigError as refusal:
        if asked:
            return model.in_dtype(asked, plain)
        if not approximate:
            raise
        return _having_guessed(model.in_dtype(plain, plain), refusal)
    if asked is None or asked == stored.name:
        return stored
    if (asked, stored.name) == ("w8a8", STATIC_W8A8):
        return replace(stored, name=asked)
    return model.in_dtype(asked, plain)


def _having_guessed(precision: Precision, refusal: ConfigError) -> Precision:
    guess = f"{reason_of(refusal)}, so the weights are taken as {precision.name}"
    return replace(precision, assumptions=(guess,))


def _within_arithmetic(precision: Precision, hardware: Hardware, approximate: bool) -> Precision:
    """Refuse a type that the chip lacks, or with `approximate` put the nearest in its place."""
    for dtype in sorted({storage.dtype for storage in precision.storages.values()}):
        if _can_multiply(hardware, dtype):
            continue
        reason = f"{hardware.name} has no {dtype} arithmetic"
        candidates = _NEAREST_DTYPES.get(dtype, ())
        nearest = next((other for other in candidates if _can_multiply(hardware, other)), None)
        if nearest is None:
            raise NoArithmeticError(reason, NAME_A_DTYPE)
        if not approximate:
            remedy = f"{NAME_A_DTYPE}, or let `approximate=True` price it as {nearest}"
            raise NoArithmeticError(reason, remedy)
        guess = f"{reason}, so those weights are taken as {nearest}"
        precision = _with_stand_in(precision, dtype, nearest, guess)
    return precision


def _can_multiply(hardware: Hardware, dtype: str) -> bool:
    lists_no_peaks = not hardware.fp16_tflops  # Such a profile rules out no type.
    return lists_no_peaks or bool(hardware.peak_flops_per_us(kernel_dtype(dtype)))


def _with_stand_in(precision: Precision, dtype: str, stand_in: str, guess: str) -> Precision:
    storages = {
        place: Storage(stand_in, storage.scale_bits) if storage.dtype == dtype else storage
        for place, storage in precision.storages.items()
    }
    return replace(
        precision,
        name=stand_in if precision.name == dtype else precision.name,
        storages=storages,
        assumptions=(*precision.assumptions, guess),
    )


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
