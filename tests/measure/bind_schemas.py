"""Run the Ascend workloads against a wheel's schemas and shape functions, and print a report.

Registering them with torch is global, so this runs as a process of its own.
"""

import itertools
import json
import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import yaml

from opperf_ml.core.rounding import next_multiple
from opperf_ml.hardware import find_profile
from opperf_ml.hardware.profile import GIB
from opperf_ml.measure.device.torch_devices import schema_abilities
from opperf_ml.measure.workloads import Bench, mc2, workload_for
from opperf_ml.measure.workloads.bench import Communicator
from opperf_ml.measure.workloads.dtypes import activation_type
from opperf_ml.measure.workloads.mla_prefill import is_mla_prefill
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid
from tests.measure.examples import NPU_ABILITIES, ONE_DEVICE_OPS, npu_examples
from tests.measure.meta_ops import MetaOps

SHAPES_PER_REGIME = 4

# What the shape functions import from torch_npu, by module. A package comes before its modules.
STAND_IN_MODULES = {
    "torch_npu": {
        "int4": 285,
        "hifloat8": 290,
        "float8_e5m2": 291,
        "float8_e4m3fn": 292,
        "float8_e8m0fnu": 293,
        "float4_e2m1fn_x2": 296,
        "float4_e1m2fn_x2": 297,
    },
    "torch_npu.utils": {},
    "torch_npu.utils._error_code": {"ErrCode": mock.Mock(), "ops_error": lambda _: ""},
    "torch_npu.npu": {},
    "torch_npu.npu.utils": {
        "get_cann_version": lambda *_, **__: "8.5.0",
        "_is_gte_cann_version": lambda *_, **__: True,
    },
    "torch_npu.npu._backends": {"get_soc_version": lambda: 221},
}


def define_schemas(package, atb_package):
    library = torch.library.Library("npu", "DEF")
    listing = (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_bytes()
    for entry in yaml.load(listing, yaml.CSafeLoader)["custom"]:
        if "Dimname" not in entry["func"]:  # Newer torch has dropped the type.
            library.define(entry["func"])
    # ATB's schemas are not listed, but older libraries hold them as whole strings.
    atb_library = (atb_package / "lib/libop_plugin_atb.so").read_bytes()
    atb_schema = re.search(rb"_npu_reshape_and_cache\(Tensor[^\0]+", atb_library).group()
    library.define(atb_schema.decode())
    return library


def register_shape_functions(package):
    for name, contents in STAND_IN_MODULES.items():
        module = ModuleType(name)
        vars(module).update(contents)
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    return runpy.run_path(str(package / "op_plugin/meta/_meta_registrations.py"))


def elementwise_size(shape):
    tokens = shape["tokens"]
    hidden = shape["hidden"]
    match shape["kind"]:
        case "pad":
            return next_multiple(tokens, 16), hidden
        case "add_rms_norm":
            return 2 * tokens, hidden
        case "gating":
            return tokens, min(8, hidden)
        case "qk_norm_rope":
            heads = hidden // 128
            kv_heads = max(
                count for count in range(1, max(heads // 5, 1) + 1) if heads % count == 0
            )
            return tokens, 128 * (heads - kv_heads)
    return tokens, hidden


def expected_size(op, shape):
    tokens = shape.get("batch", 1) * shape.get("q_len", 1)
    match op:
        case "elementwise":
            return elementwise_size(shape)
        case "gemm" if shape["batch"] > 1:
            return shape["batch"], shape["m"], shape["n"]
        case "gemm":
            return shape["m"], shape["n"]
        case "grouped_gemm":
            return shape["groups"] * shape["m"], shape["n"]
        case "moe":
            return shape["tokens"], shape["hidden"]
        case "attention":
            return tokens, shape["heads"], 128 if is_mla_prefill(shape) else shape["head_dim"]
        case "mla":
            return tokens, shape["heads"], 512
        case "indexer":
            return tokens, 1, shape["topk"]
        case "sparse_attention":
            return tokens, shape["heads"], 128 if shape["kind"] == "nsa" else 512
        case "linear_attention":
            return tokens, shape["value_heads"], shape["value_dim"]
    raise KeyError(f"say here what size of result {op} gives")


def expected_dtype(op, shape):
    if op == "indexer":
        return torch.int32
    return torch.float32 if shape.get("kind") == "quant" else activation_type(shape)


def grid_shapes(bench, op):
    """A few shapes of each regime that the bench takes."""
    family = FAMILIES[op]
    workload = workload_for(op)
    hardware = find_profile("ascend-910b2")
    by_regime = defaultdict(list)
    for dtype in ("bf16", "fp16", "int8", "w8a8", "w4a8"):
        for shape in grid.candidates(family, hardware, 0, {"dtype": dtype}, draws=200):
            fits = workload.memory_bytes(bench, shape) < 8 * GIB
            if fits and not workload.objection(bench, shape):
                by_regime[family.regime(shape)].append(shape)
    for shapes in by_regime.values():
        yield from shapes[:SHAPES_PER_REGIME]


def cases_to_bind(bench):
    cases = [
        (op, shape) for op, shape in npu_examples() if not workload_for(op).objection(bench, shape)
    ]
    for op in ONE_DEVICE_OPS:
        cases += [(op, shape) for shape in grid_shapes(bench, op)]
    return cases


def wrong_outputs(bench, cases):
    for op, shape in cases:
        case = workload_for(op).npu(bench, shape)
        # The indexer's result needs the values of its output, which a meta tensor lacks.
        output = case.call(*case.operands()) if op == "indexer" else case.run_once()
        if output.shape != expected_size(op, shape) or output.dtype != expected_dtype(op, shape):
            yield f"{op} {shape}: {output.shape} {output.dtype}"


def wrong_mc2_outputs(ops):
    for kind, abilities in itertools.product(("mc2", "mc2_quant"), ({"a3"}, set())):
        shape = {"kind": kind, "bytes": 2**20, "ranks": 16}
        bench = Bench("meta", ops, frozenset(abilities), communicator=Communicator("group", 3))
        if mc2.build(bench, shape).run_once().shape != mc2.input_size(shape):
            yield f"{shape} on {abilities}"


def mistakes_let_through(bench):
    """Make calls that are wrong on purpose, to show that binding can fail."""
    x = bench.full((4, 8), 1, torch.int8)
    weight = bench.full((16, 8), 1, torch.int8)
    scale = bench.full((8,), 1, torch.bfloat16)
    wrong_calls = {
        "keyword": lambda: bench.ops.npu_format_cast(weight, format=29),
        "size": lambda: bench.ops.npu_quant_matmul(x, weight, scale, output_dtype=torch.bfloat16),
    }
    for mistake, call in wrong_calls.items():
        try:
            call()
        except RuntimeError:
            continue
        yield f"a call with a wrong {mistake} was let through"


def main(wheel, atb_wheel):
    package = Path(wheel) / "torch_npu"
    # Torch forgets a registration once nothing refers to it.
    registrations = (
        define_schemas(package, Path(atb_wheel) / "torch_npu"),
        register_shape_functions(package),
    )
    ops = MetaOps(torch.ops.npu)
    lacking = {name for name, is_present in schema_abilities().items() if not is_present}
    bench = Bench("meta", ops, NPU_ABILITIES - lacking)
    cases = cases_to_bind(bench)
    wrong = [*wrong_outputs(bench, cases), *wrong_mc2_outputs(ops), *mistakes_let_through(bench)]
    print(json.dumps({"bound": len(cases), "wrong": wrong, "called": sorted(ops.called)}))
    del registrations


if __name__ == "__main__":
    main(*sys.argv[1:])
