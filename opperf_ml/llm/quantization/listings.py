"""Schemes from files that list every tensor: msModelSlim's description, and safetensors headers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opperf_ml.llm.config import DESCRIPTION
from opperf_ml.llm.quantization.matrices import Matrix, Naming, Place
from opperf_ml.llm.quantization.rules import Scheme, as_usual
from opperf_ml.llm.quantization.storage import (
    FP8,
    MODELSLIM_LABELS,
    MXFP4_WEIGHTS,
    MXFP8,
    NVFP4,
    PLAIN,
    STATIC_W8A8,
    Storage,
    in_groups,
    labelled,
    not_covered,
    usual_storage,
)

_WEIGHT_TENSORS = ("weight", "weight_packed", "qweight", "blocks")
_SCALE_TENSORS = ("weight_scale_inv", "weight_scale", "scales", "scale", "deq_scale")
_EXPONENT_TYPES = ("U8", "F8_E8M0")  # An MX format's scales are bare powers of two.
_FP8_DTYPES = ("fp8", "fp8_block", "mxfp8", "w8a16")
_FOUR_BIT_DTYPES = ("w4a16", "w4a8", "w4a4", "mxfp4", "nvfp4")
# Narrow numbers are packed into wider ones, so a tensor's element type leaves several of ours open.
_DTYPES_HELD_IN = {
    "BF16": (PLAIN.dtype,),
    "F16": (PLAIN.dtype,),
    "F32": (PLAIN.dtype,),
    "F8_E4M3": _FP8_DTYPES,
    "F8_E4M3FNUZ": _FP8_DTYPES,
    "F8_E5M2": _FP8_DTYPES,
    "I8": ("w8a8", STATIC_W8A8, "w8a16", *_FOUR_BIT_DTYPES),
    "U8": _FOUR_BIT_DTYPES,
    "F4": _FOUR_BIT_DTYPES,
    "I32": ("w8a16", *_FOUR_BIT_DTYPES),
}


class Listing:
    """The storage of each of the modules that a file lists."""

    def __init__(self, entries: Iterable[tuple[Place, Storage]]) -> None:
        self._by_place: dict[Place, Counter[Storage]] = defaultdict(Counter)
        self._by_kind: dict[str, Counter[Storage]] = defaultdict(Counter)
        for place, storage in entries:
            self._by_place[place][storage] += 1
            self._by_kind[place.kind][storage] += 1

    @property
    def storages(self) -> Counter[Storage]:
        return sum(self._by_kind.values(), Counter[Storage]())

    @property
    def assumptions(self) -> tuple[str, ...]:
        mixed_kinds = {place.kind for place, counts in self._by_place.items() if len(counts) > 1}
        return tuple(
            f"one layer's {kind} matrices differ in type, and are all taken to have the commonest"
            for kind in sorted(mixed_kinds)
        )

    def as_listed(self, matrix: Matrix) -> Storage | None:
        return _commonest(self._by_place.get(matrix.place))

    def as_in_other_layers(self, matrix: Matrix) -> Storage | None:
        return _commonest(self._by_kind.get(matrix.place.kind))


def described_scheme(description: Mapping[str, Any], naming: Naming, has_experts: bool) -> Scheme:
    """msModelSlim gives a label to each tensor, and one to the whole model."""

    def storage_of(label: object, subject: str) -> Storage:
        storage = labelled(label, MODELSLIM_LABELS, f"{DESCRIPTION} gives {subject:.80}")
        is_grouped = storage.dtype in _FOUR_BIT_DTYPES and not storage.scale_bits
        return in_groups(storage.dtype, description.get("group_size")) if is_grouped else storage

    entries = []
    for name, label in description.items():
        if place := naming.place_of(name.removesuffix(".weight")):
            entries.append((place, storage_of(label, name)))
    listing = Listing(entries)
    if entries:
        quantised = [storage for storage, _ in listing.storages.most_common() if storage != PLAIN]
        usual = quantised[0] if quantised else PLAIN
    else:
        usual = storage_of(description.get("model_quant_type"), "the model")
    cache_labels = (description.get("kv_cache_type"), description.get("kv_quant_type"))
    return Scheme(
        rules=[listing.as_listed, listing.as_in_other_layers, *as_usual(usual, has_experts)],
        cache="int8" if description.get("fa_quant_type") or "C8" in cache_labels else "",
        assumptions=listing.assumptions,
    )


class _Module(NamedTuple):
    """What the headers show of one matrix."""

    name: str
    weight_type: str
    scale_type: str  # Empty if it has no scale.
    scale_shape: Sequence[int]
    has_input_scale: bool


def settled_by_headers(declared: Scheme, tensors: Mapping[str, Any], naming: Naming) -> Scheme:
    """The tensors decide which matrices are quantised. The declared scheme adds the details."""
    modules = _modules(tensors, naming)
    if not modules:
        return declared
    places = dict.fromkeys(place for place, _ in modules)
    declared_at = {place: declared.storage_of(naming.matrix(place)) for place in places}
    declared_anywhere = list(dict.fromkeys(declared_at.values()))
    listing = Listing(
        (place, _stored(module, [declared_at[place], *declared_anywhere]))
        for place, module in modules
    )
    seen_quantised = set(listing.storages) - {PLAIN}

    def as_declared_if_seen(matrix: Matrix) -> Storage | None:
        storage = declared.storage_of(matrix)
        return storage if storage in seen_quantised else None

    rules = [listing.as_listed, as_declared_if_seen, listing.as_in_other_layers]
    return replace(declared, rules=rules, assumptions=listing.assumptions)


def _modules(tensors: Mapping[str, Any], naming: Naming) -> list[tuple[Place, _Module]]:
    by_module: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module_name, role = _module_and_role(name)
        by_module[module_name][role] = tensor
    modules = []
    for name, by_role in by_module.items():
        place = naming.place_of(name)
        weights = [by_role[role] for role in _WEIGHT_TENSORS if role in by_role]
        if not (place and weights):
            continue
        scales = [by_role[role] for role in _SCALE_TENSORS if role in by_role]
        scale: Mapping[str, Any] = scales[0] if scales else {"dtype": "", "shape": []}
        module = _Module(
            name=name,
            weight_type=weights[0]["dtype"],
            scale_type=scale["dtype"],
            scale_shape=scale["shape"],
            has_input_scale="input_scale" in by_role,
        )
        modules.append((place, module))
    return modules


def _module_and_role(tensor_name: str) -> tuple[str, str]:
    """Experts that are stacked in one tensor have no `.weight`, and gpt-oss's end in `_blocks`."""
    module_name, _, role = tensor_name.rpartition(".")
    projection, is_stacked, stacked_role = role.partition("_proj")
    if is_stacked:
        return f"{module_name}.{projection}_proj", stacked_role.lstrip("_") or "weight"
    return module_name, role


def _stored(module: _Module, declared: Sequence[Storage]) -> Storage:
    """The first declared storage that its tensor can hold, or else what its scales show."""
    possible = _DTYPES_HELD_IN.get(module.weight_type, ())
    if PLAIN.dtype in possible:
        return PLAIN
    for storage in declared:
        if storage.dtype in possible:
            return storage
    if storage_shown := _shown_by_scales(module):
        return storage_shown
    raise not_covered(
        f"{module.name:.80} is stored as {module.weight_type:.20} by an unnamed scheme"
    )


def _shown_by_scales(module: _Module) -> Storage | None:
    has_exponents = module.scale_type in _EXPONENT_TYPES
    if module.weight_type.startswith("F8_"):
        if module.scale_type == "U8":
            return MXFP8
        is_grid = sum(side > 1 for side in module.scale_shape) > 1
        return usual_storage("fp8_block") if is_grid else FP8
    if module.weight_type in ("U8", "I8", "F4") and has_exponents:
        return MXFP4_WEIGHTS
    if module.weight_type in ("U8", "F4") and module.scale_type == "F8_E4M3":
        return NVFP4
    if module.weight_type == "I8" and module.scale_type:
        return Storage(STATIC_W8A8 if module.has_input_scale else "w8a8")
    return None


def _commonest(counts: Counter[Storage] | None) -> Storage | None:
    return max(counts, key=counts.__getitem__) if counts else None
