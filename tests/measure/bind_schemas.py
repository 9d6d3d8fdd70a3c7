"""Run the Ascend workloads against a wheel's schemas and shape functions. Registration is global: run it alone."""

import itertools
import json
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import yaml

from opperf_ml.hardware import find_profile
from opperf_ml.measure.device.backends import op_abilities
from opperf_ml.measure.workloads import Bench, mc2, workload_for
from opperf_ml.measure.workloads.bench import activation_type
from opperf_ml.measure.workloads.mla_prefill import is_mla_prefill
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid
from tests.measure.examples import NPU_ABILITIES, ONE_DEVICE, npu_examples
from tests.measure.meta_ops import MetaOps

_TYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
}
_TYPE_CODES |= {"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}


def register(package, atb_package):
    """What must be kept alive."""
    library = torch.library.Library("npu", "DEF")
    listing = yaml.load(
        (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_bytes(), yaml.CSafeLoader
    )
    for entry in listing["custom"]:
        if "Dimname" not in entry["func"]:  # Newer torch has dropped the type.
            library.define(entry["func"])
    # ATB's schemas are not listed, but older libraries hold them as whole strings.
    atb = re.search(
        rb"_npu_reshape_and_cache\(Tensor[^\0]+",
        (atb_package / "lib/libop_plugin_atb.so").read_bytes(),
    )
    library.define(atb[0].decode())
    contents = {
        "": _TYPE_CODES,
        ".utils": {},
        ".utils._error_code": {"ErrCode": mock.Mock(), "ops_error": lambda _: ""},
        ".npu": {},
        ".npu.utils": {
            "get_cann_version": lambda *_, **__: "8.5.0",
            "_is_gte_cann_version": lambda *_, **__: True,
        },
        ".npu._backends": {"get_soc_version": lambda: 221},
    }
    for suffix, names in contents.items():
        module = sys.modules[f"torch_npu{suffix}"] = ModuleType(f"torch_npu{suffix}")
        vars(module).update(names)
        if suffix:
            parent, _, own = module.__name__.rpartition(".")
            setattr(sys.modules[parent], own, module)
    return library, runpy.run_path(str(package / "op_plugin/meta/_meta_registrations.py"))


def output_size(op, s):
    tokens = s.get("batch", 1) * s.get("q_len", 1)
    if op == "elementwise":
        rows = {"pad": -(-s["tokens"] // 16) * 16, "add_rms_norm": 2 * s["tokens"]}.get(
            s["kind"], s["tokens"]
        )
        heads = s["hidden"] // 128
        queries = next(
            (heads - kv for kv in range(max(heads // 5, 1), 0, -1) if heads % kv == 0), 0
        )
        return rows, {"gating": min(8, s["hidden"]), "qk_norm_rope": 128 * queries}.get(
            s["kind"], s["hidden"]
        )
    return {
        "gemm": lambda: (*[s["batch"]] * (s["batch"] > 1), s["m"], s["n"]),
        "grouped_gemm": lambda: (s["groups"] * s["m"], s["n"]),
        "moe": lambda: (s["tokens"], s["hidden"]),
        "attention": lambda: (tokens, s["heads"], 128 if is_mla_prefill(s) else s["head_dim"]),
        "mla": lambda: (tokens, s["heads"], 512),
        "indexer": lambda: (tokens, 1, s["topk"]),
        "sparse_attention": lambda: (tokens, s["heads"], 128 if s["kind"] == "nsa" else 512),
        "linear_attention": lambda: (tokens, s["value_heads"], s["value_dim"]),
    }[op]()


def cases(bench):
    yield from (
        (op, shape) for op, shape in npu_examples() if not workload_for(op).objection(bench, shape)
    )
    for op in ONE_DEVICE:
        workload, taken = workload_for(op), {}
        for dtype in ("bf16", "fp16", "int8", "w8a8", "w4a8"):
            for shape in grid.candidates(
                FAMILIES[op], find_profile("ascend-910b2"), 0, {"dtype": dtype}, draws=200
            ):
                if (
                    not workload.objection(bench, shape)
                    and workload.memory_bytes(bench, shape) < 2**33
                ):
                    taken.setdefault(FAMILIES[op].regime(shape), []).append(shape)
        yield from ((op, shape) for shapes in taken.values() for shape in shapes[:4])


def main(folder, atb_folder):
    alive = register(Path(folder) / "torch_npu", Path(atb_folder) / "torch_npu")
    ops = MetaOps(torch.ops.npu)
    lacking = {name for name, held in op_abilities(torch.ops.npu).items() if not held}
    bench, bound, wrong = Bench("meta", ops, NPU_ABILITIES - lacking), 0, []
    for op, shape in cases(bench):
        case = workload_for(op).npu(bench, shape)
        output = case.call(*case.operands())
        output = output if op == "indexer" else case.result(output)
        dtype = (
            torch.int32
            if op == "indexer"
            else torch.float32
            if shape.get("kind") == "quant"
            else activation_type(shape)
        )
        bound += 1
        if (tuple(output.shape), output.dtype) != (output_size(op, shape), dtype):
            wrong.append(f"{op} {shape}: {output.shape} {output.dtype}")
    for kind, chip in itertools.product(("mc2", "mc2_quant"), ({"a3"}, set())):
        shape = {"kind": kind, "bytes": 2**20, "ranks": 16}
        case = mc2.build(Bench("meta", ops, frozenset(chip), communicator=("group", 3)), shape)
        if case.call(*case.operands()).shape != mc2.sizes(shape):
            wrong.append(f"{shape} on {chip}")
    x, weight, scale = (
        bench.full(size, 1, kind)
        for size, kind in (((4, 8), torch.int8), ((16, 8), torch.int8), ((8,), torch.bfloat16))
    )
    controls = {
        "keyword": lambda: ops.npu_format_cast(weight, format=29),
        "size": lambda: ops.npu_quant_matmul(x, weight, scale, output_dtype=torch.bfloat16),
    }
    for name, control in controls.items():
        with suppress(RuntimeError):
            control()
            wrong.append(f"a call with a wrong {name} was let through")
    print(json.dumps({"bound": bound, "wrong": wrong, "called": sorted(ops.called)}))
    del alive


if __name__ == "__main__":
    main(*sys.argv[1:])
