"""A program written against release 6e7dc00. It prints its answers for the home that it is given.

Never edit it: tests/fixtures/home-6e7dc00/answers.json is what it printed under that release.
"""

import contextlib
import dataclasses
import io
import json
import pickle
import sys
import warnings
from pathlib import Path

import opperf_ml
from opperf_ml import Predictor, StepModel, cli, tiling

SHAPES = [
    *(
        ("gemm", {"m": m, "n": n, "k": k, "dtype": dtype})
        for dtype in ("bf16", "fp16", "fp32", "int8", "w8a8", "fp8")
        for m, n, k in ((1, 4096, 7168), (48, 1000, 4097), (3000, 8192, 2048), (70_000, 128, 70_000))
    ),
    ("gemm", {"m": 8, "n": 512, "k": 128, "batch": 16, "trans_b": False, "bias": True}),
    *(("attention", (4, q_len, 3000, 32, 8, 128)) for q_len in (1, 4, 9, 512, 3000)),
    *(("elementwise", (kind, 300, 4096)) for kind in ("add_rms_norm", "swiglu", "rope", "pad")),
    *(("collective", (kind, 2**20, 4)) for kind in ("all_reduce", "all_gather")),
]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 12,
    "vocab_size": 50_000,
}
BATCHES = [[(1, 1535)] * 32, [(512, 0)], [(1, 700)] * 8 + [(256, 1024)]]


def command(home, line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main([*line.split(), "--home", str(home), "--json"])
    return {"status": status, "json": json.loads(out.getvalue())}


def answers(home):
    warnings.simplefilter("ignore", opperf_ml.UnmeasuredWarning)
    found = {}
    for hardware in ("ascend-910b3", "rack-7"):
        predictor = pickle.loads(pickle.dumps(Predictor(hardware, home=home, strict=False)))
        shapes = SHAPES if hardware == "ascend-910b3" else SHAPES[:8]
        found[hardware] = [predictor.predict(op, shape) for op, shape in shapes]
        found[f"{hardware} estimates"] = [predictor.estimate(op, shape).predicted_us for op, shape in shapes]
        columns = {"m": [1, 100, 5000], "n": 4096, "k": 2048}
        found[f"{hardware} many"] = predictor.predict_many("gemm", columns, threads=2).tolist()
        found[f"{hardware} bound"] = [predictor.bind("gemm", n=4096, k=2048)(m) for m in (7, 50_000)]
    step = StepModel(CONFIG, "ascend-910b3", 2, 1, "w8a8", home=home)
    found["steps"] = [step.predict(batch) for batch in BATCHES]
    step.load_correction(Path(home) / "correction.json")
    found["corrected steps"] = [step.predict(batch, quantile=level) for batch in BATCHES for level in (None, 0.9)]
    found["chunk"] = step.max_tokens_within(30_000, BATCHES[0], limit=9000, cached=128, align=16, quantile=0.9)
    found["observations"] = step.observations
    found["tiling"] = dataclasses.asdict(tiling.pp_matmul(m=16, k=7168, n=4096))
    predicted = command(home, "predict --op gemm --hardware 910b3 m=128 n=4096 k=7168 dtype=w8a8")["json"]
    found["predict"] = {name: predicted[name] for name in ("op", "hardware", "shape", "predicted_us")}
    explained = command(home, "explain --op gemm --hardware rack-7 m=128 n=4096 k=7168")["json"]
    found["explain"] = {name: explained[name] for name in explained.keys() - {"low_us", "high_us", "source"}}
    status = command(home, "status")["json"]
    found["measurements"] = status["measurements"]
    found["models"] = [model for model in status["models"] if model["place"] == "home"]
    with contextlib.redirect_stdout(io.StringIO()) as table:
        cli.main(["export", "--op", "gemm", "--hardware", "910b3", "--home", str(home)])
    rows = table.getvalue().splitlines()
    found["stored"] = [dict(zip(rows[0].split(","), row.split(","), strict=True)) for row in rows[1::10]]
    return found


if __name__ == "__main__":
    print(json.dumps(answers(sys.argv[1]), indent=1, sort_keys=True))
