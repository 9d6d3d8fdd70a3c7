"""A program written against release aeba5ca, which uses all of that release's public surface.

Never edit it: tests/fixtures/home-aeba5ca/answers.json is what it printed under that release.

It prints two things. "exact" holds the values that no later release may change. "outline" holds
only the keys, attributes and types of the other results, whose figures may be corrected.
"""

import contextlib
import copy
import io
import json
import numbers
import os
import pickle
import shutil
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

import opperf_ml
from opperf_ml import Predictor, StepModel, cli, simulate, tiling, workflows

CHIP = "ascend-910b3"
ADAPTED_CHIP = "rack-9"
GEMMS = [
    {"m": 1, "n": 4096, "k": 7168},
    {"m": 48, "n": 1000, "k": 4097},
    {"m": 3000, "n": 8192, "k": 2048},
    {"m": 70_000, "n": 128, "k": 70_000},
    {"m": 8, "n": 512, "k": 128, "batch": 16, "trans_b": False, "bias": True},
]
SHAPES = [
    *(("gemm", shape) for shape in GEMMS),
    *(("attention", (4, q_len, 3000, 16, 4, 128)) for q_len in (1, 512, 3000)),
    *(("elementwise", (kind, 300, 4096)) for kind in ("add_rms_norm", "swiglu", "rope")),
    *(("collective", (kind, 2**20, 4)) for kind in ("all_reduce", "all_gather")),
    *(
        ("linear_attention", {"batch": 4, "q_len": q_len, "key_heads": 8, "value_heads": 16})
        for q_len in (1, 700)
    ),
]
COLUMNS = {"m": [1, 100, 5000], "n": 4096, "k": 2048}
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 12,
    "vocab_size": 50_000,
}
MIXTURE = {
    **DENSE,
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
DECODES = [(1, 1535)] * 32
BATCHES = [DECODES, [(512, 0)], [(1, 700)] * 8 + [(256, 1024)]]
STEP_KEYWORDS = {
    "dtype": "w8a8",
    "kv_dtype": "int8",
    "speculative_tokens": 1,
    "draft": "eagle3",
    "engine": "vllm",
    "capture_sizes": [2, 16, 64],
    "approximate": True,
}
MEASURING_KEYWORDS = """device devices ray budget minutes target_error strategy dtype timer cache
    model tp ep kv_dtype speculative_tokens draft approximate shapes max_latency_ms timeout_s
    retry_failed"""
# As a wrapper passes them on when its own caller gave none.
UNSET_MEASURING_KEYWORDS = dict.fromkeys(MEASURING_KEYWORDS.split())

ESTIMATE = "predicted_us low_us high_us source"
SCORED = "error mape_pct coverage_pct mlflow_run"
FIGURES = """mean_ttft_us median_ttft_us p99_ttft_us mean_tpot_us median_tpot_us p99_tpot_us
    output_tokens_per_s requests_per_s"""
CANDIDATE = """tp ep replicas concurrency tokens_per_s_per_device low_tokens_per_s_per_device
    high_tokens_per_s_per_device ttft_us tpot_us unmeasured_share qualifies servers flags"""
# The keys or the items of these depend on the figures, so only their own type is kept.
OPEN_ENDED = {"sources", "by_size", "levels", "links", "changed", "files", "notes", "problems"}
# These are None or not, as the figures or the tracking server have it.
OPTIONAL = {"mlflow_run", "padded", "limited_by"}


def outline(value, name=None):
    """The type of a value; of a list, that of its first item. None stands for any type."""
    if value is None or name in OPTIONAL:
        return None
    if isinstance(value, Mapping):
        keys = () if name in OPEN_ENDED else value
        return {str(key): outline(value[key], key) for key in keys}
    if isinstance(value, np.ndarray):
        return {"array of": outline(value.tolist()[0])}
    if isinstance(value, list | tuple):
        return [] if name in OPEN_ENDED else [outline(item) for item in value[:1]]
    for kind, label in ((bool | np.bool_, "bool"), (numbers.Real, "number"), (str, "text")):
        if isinstance(value, kind):
            return label
    return "path" if isinstance(value, os.PathLike) else "object"


def attributes(result, names):
    return {name: getattr(result, name) for name in names.split()}


def made_up_gemms():
    sizes = [(m, n, k) for m in (1, 40, 700, 3000) for n in (768, 5120) for k in (1280, 6144)]
    rows = pd.DataFrame(sizes, columns=["m", "n", "k"])
    return rows.assign(latency_us=6 + rows.n * rows.k * np.maximum(rows.m / 1e8, 2e-6))


def made_up_profile():
    kernel = {
        "Type": "MatMulV2",
        "Input Shapes": "1024,4096;2048,4096",
        "Output Shapes": "1024,2048",
        "Input Data Types": "DT_BF16;DT_BF16",
        "Output Data Types": "DT_BF16",
        "Input Formats": "ND;ND",
        "Output Formats": "ND",
        "Block Dim": 20,
        "Duration(us)": 100.0,
    }
    return pd.DataFrame([kernel] * 3)


def use_predictor(home, exact, loose):
    for timing in ("measured", "serving"):
        predictor = Predictor(hardware=CHIP, home=home, strict=True, timing=timing)
        predictor = pickle.loads(pickle.dumps(predictor))
        predictor.reload()
        bound = predictor.bind(op="gemm", quantile=None, n=4096, k=2048)
        many = predictor.predict_many(op="gemm", shapes=COLUMNS, quantile=None, threads=2)
        exact[f"{timing} timing"] = {
            **attributes(predictor, "hardware strict timing"),
            "predict": [predictor.predict(op=op, shape=shape) for op, shape in SHAPES],
            "estimate": [predictor.estimate(op, shape).predicted_us for op, shape in SHAPES],
            "many": many.tolist(),
            "bound": [bound(m) for m in (7, 50_000)],
        }
    adapted = Predictor(ADAPTED_CHIP, home=home)
    exact["adapted"] = [adapted.predict("gemm", shape) for shape in GEMMS]
    exact["tiling"] = dict(vars(tiling.pp_matmul(m=16, k=7168, n=4096)))

    estimates = predictor.estimate_many(op="gemm", shapes=pd.DataFrame(COLUMNS), threads=1)
    # These two take no home, so they ask about a chip that only the shipped models know.
    on_a_gpu = {"op": "gemm", "shape": GEMMS[0], "hardware": "h100-sxm", "timing": "serving"}
    estimate = opperf_ml.estimate(**on_a_gpu)
    assert isinstance(estimates, opperf_ml.Estimates)
    assert isinstance(estimate, opperf_ml.Estimate)
    loose["estimates"] = attributes(estimates, ESTIMATE)
    loose["estimate"] = attributes(estimate, ESTIMATE)
    loose["predict"] = opperf_ml.predict(**on_a_gpu, quantile=0.9)
    loose["quantile"] = predictor.predict("gemm", GEMMS[0], quantile=0.9)
    loose["version"] = opperf_ml.__version__


def use_logged_model(home, exact, loose):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(str(home / "logged-model"))
    answers = model.predict(pd.DataFrame(COLUMNS))
    exact["logged model"] = answers.predicted_us.tolist()
    loose["logged model"] = answers.to_dict("records")


def use_plain_step(home, exact, loose):
    step = StepModel(DENSE, CHIP, 2, 1, "bf16", home=home, strict=True)
    exact["steps"] = [step.predict(batch) for batch in BATCHES]
    exact["step"] = attributes(step, "hardware dtype speculative_tokens replicas observations")

    corrected = copy.copy(step)
    corrected.load_correction(path=home / "correction.json")
    exact["corrected steps"] = [corrected.predict(batch) for batch in BATCHES]
    corrected.save_correction(path=home / "saved-again.json")
    step.load_correction(home / "saved-again.json")
    step.reload()
    step = pickle.loads(pickle.dumps(step))
    exact["steps corrected again"] = [step.predict(batch) for batch in BATCHES]
    exact["observations"] = step.observations
    exact["chunk"] = step.max_tokens_within(20_000, DECODES, limit=9000, cached=128, align=16)

    evaluated = workflows.evaluate(
        steps=home / "steps.jsonl",
        model=DENSE,
        hardware=CHIP,
        tp=2,
        correction=home / "correction.json",
        max_error=50,
        home=home,
    )
    exact["trace"] = {
        **attributes(evaluated, "hardware unusable passed"),
        "steps": evaluated.error["steps"],
        "mape_pct": round(evaluated.mape_pct, 1),
    }
    loose["evaluate steps"] = attributes(evaluated, f"{SCORED} observing")


def use_served_step(home, exact, loose):
    step = StepModel(config=MIXTURE, hardware=CHIP, tp=2, ep=4, home=home, **STEP_KEYWORDS)
    exact["served step"] = attributes(step, "dtype speculative_tokens replicas")
    batch = [(2, 900)] * 4
    others = [[(256, 0)]]
    step.observe(batch=batch, measured_us=1.2 * step.predict(batch, others=others), others=others)
    part = step.breakdown(batch=batch, others=others)[0]
    memory = step.memory(memory_share=0.8, reserve_bytes=2**30)
    assert isinstance(part, opperf_ml.StepPart)
    assert isinstance(memory, opperf_ml.Memory)
    loose["served step"] = {
        "assumptions": step.assumptions,
        "predict": step.predict(batch=batch, quantile=0.9, others=others),
        "chunk": step.max_tokens_within(
            budget_us=1e5, running=batch, limit=999, cached=16, align=8, quantile=0.9, others=others
        ),
        "part": attributes(part, "name op calls time_us share source shapes"),
        "memory": attributes(
            memory,
            """weights_bytes kv_bytes_per_token kv_capacity_tokens kv_bytes
            state_bytes_per_request windows fits""",
        ),
        "request bytes": memory.request_bytes(100, 2000),
    }

    lengths = {"input_tokens": 200, "output_tokens": 20, "requests": 8}
    arrivals = pd.DataFrame({"arrival_s": [0, 0.5], "input_tokens": 200, "output_tokens": 20})
    runs = {
        "closed": simulate(
            step=step,
            concurrency=4,
            **lengths,
            output_spread=0.1,
            max_batch_tokens=512,
            max_requests=4,
            accept_length=1.5,
            target_ms=500,
            quantile=0.8,
            memory=memory,
            seed=1,
        ),
        "open": simulate(step, rate=5, decode_only=True, **lengths),
        "logged": simulate(step, arrivals=arrivals),
    }
    for name, run in runs.items():
        assert isinstance(run, opperf_ml.Simulation)
        loose[f"simulate {name}"] = {
            **attributes(run, FIGURES),
            **attributes(run, "unmeasured_share late_share requests steps preemptions duration_us"),
            "fast": attributes(run.fast, FIGURES),
            "slow": attributes(run.slow, FIGURES),
        }


def use_deployment_workflows(home, exact, loose):
    plan = workflows.plan(
        model=DENSE,
        devices=1,
        input_tokens=200,
        output_tokens=8,
        hardware=CHIP,
        ttft_ms=1000,
        tpot_ms=100,
        output_spread=0.1,
        max_batch_tokens=2048,
        accept_length=1.5,
        decode_only=False,
        memory_share=0.8,
        plot=None,
        home=home,
        **STEP_KEYWORDS,
    )
    loose["plan"] = {
        **attributes(plan, "hardware devices tied failure do_not_fit"),
        "best": attributes(plan.best[0], CANDIDATE),
        "candidates": attributes(plan.candidates[0], CANDIDATE),
    }
    deployment = {"model": DENSE, "hardware": CHIP, "tp": 2, "ep": 1, "home": home, **STEP_KEYWORDS}
    evaluated = workflows.evaluate(steps=home / "steps.jsonl", **deployment)
    loose["evaluate served steps"] = attributes(evaluated, SCORED)
    table = workflows.export(format="vllm-ascend", correction=None, quantile=0.9, **deployment)
    loose["export steps"] = attributes(table, "hardware rows out table")
    database = workflows.export(
        op="gemm", format="msmodeling", hardware=CHIP, model=DENSE, out=home / "database", home=home
    )
    loose["export database"] = attributes(database, "hardware files sources")


def use_reading_workflows(home, exact, loose):
    target = {"op": "gemm", "hardware": CHIP, "home": home}
    status = workflows.status(profiles=False, home=home)
    exact["measurements"] = status.measurements
    exact["models"] = [model for model in status.models if model["place"] == "home"]
    loose["status"] = attributes(status, "home problems")
    loose["profiles"] = workflows.status(profiles=True, home=home)
    for op in ("gemm", "linear_attention"):
        exported = workflows.export(op, format="table", hardware=CHIP, dtype="bf16", home=home)
        exact[f"stored {op}"] = attributes(exported, "hardware op rows flagged out")
        exact[f"stored {op} rows"] = {name: cells[::9] for name, cells in exported.table.items()}

    asking = {**target, "out": io.StringIO(), "quantile": 0.9, "strict": True, "timing": "serving"}
    answered = workflows.predict_table(shapes=pd.DataFrame(COLUMNS), **asking)
    loose["predict_table"] = attributes(answered, "rows sources records")
    swept = workflows.sweep(shape=COLUMNS, plot=None, **asking)
    loose["sweep"] = attributes(swept, "op hardware shape measured table")
    explained = workflows.explain(shape=GEMMS[2], timing="measured", **target)
    exact["explain"] = explained["predicted_us"]
    loose["explain"] = explained

    evaluated = workflows.evaluate(data=made_up_gemms(), max_error=1, only=None, mix=True, **target)
    exact["evaluate"] = attributes(evaluated, "op hardware trained_on passed")
    loose["evaluate"] = attributes(evaluated, f"{SCORED} sources")
    compared = workflows.compare(
        a=CHIP, b=ADAPTED_CHIP, dtype="bf16", max_slowdown=5, plot=None, **target
    )
    loose["compare"] = attributes(compared, "op a b shapes ratio by_regime by_size changed passed")
    audited = workflows.audit(profile=made_up_profile(), hardware=CHIP, home=home)
    loose["audit"] = attributes(audited, "hardware judged_share levels")
    loose["audited kernel"] = attributes(
        audited.kernels[0],
        """name op shape calls measured_us expected_us low_us high_us source lost_us marked
        limited_by padded""",
    )
    loose["warmup"] = workflows.warmup()


def use_commands(home, exact, loose):
    (home / "config.json").write_text(json.dumps(DENSE))
    made_up_gemms().to_csv(home / "gemms.csv", index=False)
    made_up_profile().to_csv(home / "kernel_details.csv", index=False)
    gemm = f"--op gemm --hardware {CHIP}"
    model = f"--model config.json --hardware {CHIP}"
    load = "--input-tokens 200 --output-tokens 8"
    lines = {
        "predict": f"predict {gemm} m=128 n=4096 k=7168 --quantile 0.9",
        "explain": f"explain {gemm} m=128 n=4096 k=7168",
        "step": f"step {model} --tp 2 --correction correction.json 32x1+1535 512",
        "simulate": f"simulate {model} --tp 2 --concurrency 4 {load}",
        "plan": f"plan {model} --devices 1 --tpot-ms 100 {load}",
        "evaluate": f"evaluate {gemm} --data gemms.csv",
        "evaluate steps": f"evaluate {model} --tp 2 --steps steps.jsonl",
        "audit": f"audit kernel_details.csv --hardware {CHIP}",
        "compare": f"compare --op gemm {CHIP} {ADAPTED_CHIP}",
        "export": f"export {gemm} --out stored.csv",
        "status": "status",
        "import": "import gemms.csv --op gemm --hardware rack-10",
        "sample": f"sample {gemm} --replay gemms.csv --budget 12 --home sampled",
        "train": f"train --op gemm --hardware {ADAPTED_CHIP} --data gemms.csv --trials 1 --force",
        "restore": f"restore --op gemm --hardware {ADAPTED_CHIP}",
    }
    printed = {}
    folder = os.getcwd()
    os.chdir(home)
    try:
        for name, line in lines.items():
            with contextlib.redirect_stdout(io.StringIO()) as out:
                status = cli.main(["--home", str(home), *line.split(), "--json"])
            assert status == 0, line
            printed[name] = json.loads(out.getvalue())
    finally:
        os.chdir(folder)
    loose["commands"] = printed
    exact["commands"] = {name: printed[name]["predicted_us"] for name in ("predict", "step")}


def use_writing_workflows(home, exact, loose):
    rows = made_up_gemms()
    imported = workflows.import_files(
        paths=rows,
        hardware="rack-11",
        op="gemm",
        label="second",
        encoding=None,
        kind=None,
        ranks=None,
        nodes=None,
        home=home,
    )
    exact["import"] = attributes(imported, "hardware added unusable")
    loose["import"] = attributes(
        imported, "shapes taken skipped assumed skipped_files unusable_examples notes"
    )
    sampled = workflows.sample(
        op="gemm",
        hardware=CHIP,
        base=None,
        seed=1,
        replay=rows,
        out=home / "sampled.csv",
        holdout_sweeps=False,
        dry_run=False,
        home=home / "replayed",
        **UNSET_MEASURING_KEYWORDS | {"budget": 12, "strategy": "random"},
    )
    exact["sample"] = attributes(sampled, "op hardware measured train_shapes holdout_shapes")
    loose["sample"] = attributes(sampled, "flagged failures device_s table")
    dry_run = workflows.sample(
        "gemm",
        dry_run=True,
        home=home,
        device="cpu",
        budget=12,
        minutes=1,
        target_error=10,
        strategy="spread",
        dtype="bf16",
        timer="eager",
        cache="warm",
        model=DENSE,
        tp=[1, 2],
        ep=1,
        kv_dtype="bf16",
        speculative_tokens=1,
        draft="none",
        approximate=True,
        max_latency_ms=100,
        timeout_s=60,
    )
    loose["dry run"] = attributes(dry_run, "op hardware expected_minutes shapes")

    target = {"op": "gemm", "hardware": ADAPTED_CHIP, "home": home}
    trained = workflows.train(
        data=rows.iloc[4:],
        holdout=rows.iloc[:4],
        base=CHIP,
        seed=1,
        trials=1,
        force=True,
        only=None,
        mix=False,
        **target,
        **UNSET_MEASURING_KEYWORDS,
    )
    exact["train"] = attributes(trained, "op hardware training_rows")
    loose["train"] = attributes(trained, f"{SCORED} model kept_aside example links")
    loose["restore"] = attributes(workflows.restore(run=None, **target), "op hardware model")
    exact["restored"] = Predictor(ADAPTED_CHIP, home=home).predict("gemm", GEMMS[0])


def use_doctor(home, exact, loose):
    """A device that no machine has gives a whole diagnosis, with no kernel to wait for."""
    diagnosis = workflows.doctor(device="npu:99", devices=None, ray=None, timer="eager", home=home)
    exact["ok"] = diagnosis.ok
    loose["doctor"] = attributes(diagnosis, "facts problems notes checks")


def use_errors(home, exact, loose):
    (home / "broken").mkdir()
    (home / "broken" / "measurements.sqlite").write_text("This is no database." * 10)
    predictor = Predictor(CHIP, home=home, strict=True)
    mistakes = {
        opperf_ml.BundleError: lambda: StepModel(DENSE, CHIP, home=home).load_correction(
            home / "correction.json"
        ),
        opperf_ml.ConfigError: lambda: StepModel({**DENSE, "hidden_size": None}, CHIP, home=home),
        opperf_ml.DataError: lambda: workflows.evaluate("moe", hardware=CHIP, home=home),
        opperf_ml.HardwareError: lambda: Predictor("no-such-chip", home=home),
        opperf_ml.ShapeError: lambda: predictor.predict("gemm", (0, 1, 1)),
        opperf_ml.StoreError: lambda: workflows.export("gemm", hardware=CHIP, home=home / "broken"),
        opperf_ml.UnmeasuredError: lambda: predictor.predict("mla", (1, 1, 1024, 16)),
        opperf_ml.UsageError: lambda: Predictor(CHIP, home=home, timing="sundial"),
    }
    exact["errors"] = {}
    for expected, mistake in mistakes.items():
        try:
            mistake()
        except expected as error:
            exact["errors"][expected.__name__] = isinstance(error, opperf_ml.OpperfError)
    for needs_a_fault in (opperf_ml.DeviceError, opperf_ml.MissingExtraError):
        exact["errors"][needs_a_fault.__name__] = issubclass(needs_a_fault, opperf_ml.OpperfError)


PARTS = {
    "predictor": use_predictor,
    "logged model": use_logged_model,
    "plain step": use_plain_step,
    "served step": use_served_step,
    "deployment workflows": use_deployment_workflows,
    "reading workflows": use_reading_workflows,
    "writing workflows": use_writing_workflows,
    "commands": use_commands,
    "doctor": use_doctor,
    "errors": use_errors,
}


def answers(part, released_home):
    """Each part works on a copy of the home."""
    exact = {}
    loose = {}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", opperf_ml.UnmeasuredWarning)
        home = Path(shutil.copytree(released_home, Path(scratch) / "home"))
        PARTS[part](home, exact, loose)
    return {"exact": exact, "outline": outline(loose)}


if __name__ == "__main__":
    found = {part: answers(part, sys.argv[1]) for part in PARTS}
    print(json.dumps(found, indent=1, sort_keys=True))
