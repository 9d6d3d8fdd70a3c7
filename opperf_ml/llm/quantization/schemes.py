"""Reading each tool's account of how it quantised a checkpoint into a `Scheme`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from opperf_ml.llm.config import (
    AWQ_FILE,
    DESCRIPTION,
    GPTQ_FILE,
    MODELOPT_FILE,
    TENSORS,
    ModelConfig,
    listed,
)
from opperf_ml.llm.quantization.listings import described_scheme, settled_by_headers
from opperf_ml.llm.quantization.matrices import Naming
from opperf_ml.llm.quantization.rules import (
    Rule,
    Scheme,
    as_usual,
    for_all_layers,
    for_experts,
    for_head,
    for_names,
)
from opperf_ml.llm.quantization.storage import (
    FP8,
    MODELOPT_LABELS,
    MODELSLIM_LABELS,
    MXFP4,
    MXFP4_WEIGHTS,
    MXFP8,
    NAME_A_DTYPE,
    NVFP4,
    NVFP4_WEIGHTS,
    PLAIN,
    STATIC_W8A8,
    USUAL_BLOCK,
    USUAL_GROUP,
    Storage,
    in_blocks,
    in_groups,
    labelled,
    not_covered,
)
from opperf_ml.llm.refusals import NotCoveredError
from opperf_ml.llm.tensor_headers import LATER_EXPERT

Section = Mapping[str, Any]  # A `quantization_config`, a file that stands for one, or a part.

_METHOD_OF_FILE = {MODELOPT_FILE: "modelopt", GPTQ_FILE: "gptq", AWQ_FILE: "awq"}
_EXCLUSION_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "exclude_modules",
    "exclude",
    "ignore",
)
_EXPERT_DTYPES = {"fp4": MXFP4_WEIGHTS, "mxfp4": MXFP4_WEIGHTS, "nvfp4": NVFP4}
_SMALL_FLOAT_GROUPS = {  # By the widths, and by how many weights share a scale.
    ("w8a8", 32): MXFP8,
    ("w4a4", 32): MXFP4,
    ("w4a8", 32): MXFP4._replace(dtype="w4a8"),
    ("w4a16", 32): MXFP4_WEIGHTS,
    ("w4a4", 16): NVFP4,
    ("w4a16", 16): NVFP4_WEIGHTS,
}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, re.error)


def read_scheme(config: ModelConfig, naming: Naming, has_experts: bool) -> Scheme:
    """The checkpoint's scheme. One that cannot be priced raises `NotCoveredError`."""
    try:
        declared = _declared_scheme(config, naming, has_experts)
        return settled_by_headers(declared, config.get(TENSORS) or {}, naming)
    except NotCoveredError:
        raise
    except _MALFORMED as error:
        detail = f"it has no {error}" if isinstance(error, KeyError) else error
        reason = f"the checkpoint's account of its quantisation cannot be read ({detail})"
        raise NotCoveredError(reason, NAME_A_DTYPE) from None


def names_its_method(config: ModelConfig) -> bool:
    """Whether vLLM finds the method in the checkpoint, and refuses to be told another."""
    return bool(_section(config))


def _declared_scheme(config: ModelConfig, naming: Naming, has_experts: bool) -> Scheme:
    if description := config.get(DESCRIPTION):
        return described_scheme(description, naming, has_experts)
    if label := config.get("quantize"):  # It does not tell a static scale from a dynamic one.
        storage = labelled(label, MODELSLIM_LABELS, "quantize gives the model")
        if storage.dtype == STATIC_W8A8:
            storage = Storage("w8a8")
        return Scheme(as_usual(storage, has_experts))
    section = _section(config)
    if not section:
        return Scheme()
    method = _method(section)
    if method == "ascend":  # Older releases of msModelSlim put the description in the config.
        return described_scheme(section, naming, has_experts)
    if not method:
        raise NotCoveredError("the config's quantization_config has no quant_method", NAME_A_DTYPE)
    if method not in _READERS:
        reason = f"the step model does not cover quant_method {method!r:.60}"
        raise NotCoveredError(reason, NAME_A_DTYPE)
    return _READERS[method]({"expert_dtype": config.get("expert_dtype"), **section})


def _section(config: ModelConfig) -> Section:
    """As in vLLM, a file beside the config fills in what the config does not say."""
    section = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(section, Mapping):
        section = {"quant_method": section}
    for file_name, method in _METHOD_OF_FILE.items():
        if config.get(file_name) and (not section or _method(section).startswith(method)):
            return {"quant_method": method, **config[file_name], **section}
    return section


def _method(section: Section) -> str:
    if method := section.get("quant_method"):
        return str(method).lower()
    if "quant_algo" in section or "quantization" in section:
        return "modelopt"
    return "compressed-tensors" if "config_groups" in section else ""


def _exclusions(section: Section) -> Rule:
    entries = [entry for name in _EXCLUSION_LISTS for entry in listed(section, name)]
    return for_names(entries, PLAIN)


def _fp8(section: Section) -> Scheme:
    block = section.get("weight_block_size")
    rules = [_exclusions(section)]
    expert_dtype = section.get("store_dtype") or section.get("expert_dtype") or "fp8"
    if expert_dtype != "fp8":
        rules.append(for_experts(labelled(expert_dtype, _EXPERT_DTYPES, "expert_dtype names")))
    return Scheme([*rules, for_all_layers(in_blocks(*block) if block else FP8)])


def _w4afp8(section: Section) -> Scheme:
    experts = in_groups("w4a8", section.get("group_size", USUAL_GROUP))
    others = in_blocks(USUAL_BLOCK, USUAL_BLOCK)
    return Scheme([_exclusions(section), for_experts(experts), for_all_layers(others)])


def _mxfp8(section: Section) -> Scheme:
    label = section.get("moe_quant_algo") or "mxfp8"
    experts = labelled(label, MODELOPT_LABELS, "moe_quant_algo names")
    return Scheme([_exclusions(section), for_experts(experts), for_all_layers(MXFP8)])


def _mxfp4(section: Section) -> Scheme:
    """vLLM has this method for experts alone."""
    return Scheme([_exclusions(section), for_experts(MXFP4_WEIGHTS)])


def _awq_or_gptq(section: Section) -> Scheme:
    """GPTQ's `dynamic` has patterns that leave modules out (`-:`) or change their settings."""
    rules = [_exclusions(section)]
    if not section.get("lm_head"):
        rules.append(for_head(PLAIN))
    for entry, changes in (section.get("dynamic") or {}).items():
        storage = PLAIN if entry.startswith("-:") else _integer_weights({**section, **changes})
        pattern = entry.removeprefix("-:").removeprefix("+:")
        rules.append(for_names([f"re:{pattern}"], storage))
    storage = _integer_weights(section)
    rules.append(for_head(storage))
    if only_these := listed(section, "modules_in_block_to_quantize"):
        nested = [entry if isinstance(entry, list) else [entry] for entry in only_these]
        return Scheme([*rules, for_names(chain(*nested), storage)])
    return Scheme([*rules, for_all_layers(storage)])


def _integer_weights(section: Section) -> Storage:
    bits = section.get("bits") or section.get("w_bit")
    if bits not in (4, 8):
        raise not_covered(f"quant_method {_method(section)!r:.60} gives weights {bits!r:.20} bits")
    group_size = section.get("group_size", section.get("q_group_size"))
    has_zero_points = section.get("zero_point") or section.get("sym") is False
    return in_groups(f"w{bits}a16", group_size, bits if has_zero_points else 0)


def _modelopt(section: Section) -> Scheme:
    section = {**section, **section.get("quantization", {})}
    algorithm = section["quant_algo"]
    rules = [_exclusions(section)]
    if str(algorithm).upper() == "MIXED_PRECISION":
        names_by_storage: dict[Storage, list[str]] = defaultdict(list)
        for name, settings in section["quantized_layers"].items():
            storage = labelled(settings["quant_algo"], MODELOPT_LABELS, f"{name:.80} has")
            if not LATER_EXPERT.search(name):
                names_by_storage[storage].append(name)
        rules += [for_names(names, storage) for storage, names in names_by_storage.items()]
    else:
        rules.append(for_all_layers(labelled(algorithm, MODELOPT_LABELS, "quant_algo names")))
    return Scheme(rules, _cache_dtype(section))


def _compressed_tensors(section: Section) -> Scheme:
    """A group that names a module comes before one that only targets its class, `Linear`."""
    sparsity = (section.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise not_covered(f"the weights have the sparse format {sparsity!r:.60}")
    by_name = [for_names(listed(section, "ignore"), PLAIN, with_children=False)]
    by_class = []
    for group_name, group in (section.get("config_groups") or {}).items():
        if not group.get("weights"):
            continue
        storage = _group_storage(group_name, group["weights"], group.get("input_activations"))
        targets = listed(group, "targets") or ["Linear"]
        by_name.append(for_names(targets, storage, with_children=False))
        if any(re.fullmatch(r"[A-Z]\w*(MoE|Experts)", target) for target in targets):
            by_name.append(for_experts(storage))
        if "Linear" in targets:
            by_class.append(for_all_layers(storage))
    if "config_groups" not in section and not section.get("kv_cache_scheme"):
        raise not_covered("quant_method 'compressed-tensors' comes with no config_groups")
    assumptions: tuple[str, ...] = ()
    if section.get("transform_config"):
        assumptions = ("the rotations of the checkpoint's transform_config take no time",)
    return Scheme(by_name + by_class, _cache_dtype(section), assumptions)


def _group_storage(name: str, weights: Section, inputs: Section | None) -> Storage:
    is_float = weights.get("type") == "float"
    weight_bits = weights["num_bits"]
    input_bits = inputs["num_bits"] if inputs else 16
    group_size = weights.get("group_size") or 0
    dtype = f"w{weight_bits}a{input_bits}"
    if is_float and (dtype, group_size) in _SMALL_FLOAT_GROUPS:
        return _SMALL_FLOAT_GROUPS[dtype, group_size]
    if is_float and dtype == "w8a8":
        usual_block = (USUAL_BLOCK, USUAL_BLOCK) if weights.get("strategy") == "block" else None
        block = weights.get("block_structure") or usual_block
        return in_blocks(*block) if block else FP8
    if inputs and dtype == "w8a8":
        return Storage(dtype if inputs.get("dynamic") else STATIC_W8A8)
    if dtype == "w8a16" or (dtype in ("w4a16", "w4a8", "w4a4") and not is_float):
        return in_groups(dtype, group_size, 0 if weights.get("symmetric", True) else weight_bits)
    raise not_covered(f"the group {name!r:.60} is {dtype:.20} in {weights.get('type')!s:.20}")


def _quark(section: Section) -> Scheme:
    """AMD's Quark. Its groups are read as those of compressed-tensors."""

    def storage_of(name: str, group: Section) -> Storage:
        inputs = group.get("input_tensors")
        return _group_storage(
            name, _quark_tensor(group["weight"]), inputs and _quark_tensor(inputs)
        )

    rules = [_exclusions(section)]
    for pattern, group in (section.get("layer_quant_config") or {}).items():
        rules.append(for_names([pattern], storage_of(pattern, group)))
    rules.append(for_all_layers(storage_of("global", section["global_quant_config"])))
    has_fp8_cache = (section.get("export") or {}).get("kv_cache_group")
    return Scheme(rules, "fp8" if has_fp8_cache else "")


def _quark_tensor(tensor: Section) -> Section:
    parts = re.fullmatch(r"(fp|u?int)(\d+)(_\w+)?", tensor["dtype"])
    if not parts:
        raise not_covered(f"quant_method 'quark' names the type {tensor['dtype']!r:.60}")
    return {
        "type": "float" if parts[1] == "fp" else "int",
        "num_bits": int(parts[2]),
        "group_size": tensor.get("group_size"),
        "block_structure": tensor.get("block_size"),
        "dynamic": tensor.get("is_dynamic"),
    }


def _cache_dtype(section: Section) -> str:
    label = section.get("kv_cache_quant_algo") or section.get("kv_cache_scheme") or "none"
    if isinstance(label, Mapping):
        number = "fp" if label.get("type") == "float" else "int"
        label = f"{number}{label.get('num_bits', 8)}"
    cache = str(label).lower()
    if cache not in ("none", "fp8", "int8"):
        raise not_covered(f"the checkpoint gives its KV cache the type {label!r:.60}")
    return "" if cache == "none" else cache


_READERS: dict[str, Callable[[Section], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "w4afp8": _w4afp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "awq": _awq_or_gptq,
    "awq_marlin": _awq_or_gptq,
    "gptq": _awq_or_gptq,
    "gptq_marlin": _awq_or_gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mxfp8": _modelopt,
    "modelopt_mixed": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "quark": _quark,
}
