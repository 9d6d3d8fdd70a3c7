"""Check that another kind of host compiles our code, and gives this machine's answers.

    python -m scripts.check_host aarch64 --python .cache/kunpeng/python
    python -m scripts.check_host no-avx2

One process there runs `warmup`. A second one answers from the compile cache, and must compile
nothing. The exit status is 1 if it does, or if its answers are not this machine's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event

from opperf_ml import Predictor, StepModel, UnmeasuredWarning, workflows
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling.grid import candidates

CHECKOUT = Path(__file__).parents[1]
# Each host's machine, and LLVM's name for its CPU. The Kunpeng 920's cores are "tsv110".
HOSTS = {"aarch64": ("aarch64", "tsv110"), "no-avx2": ("x86_64", "nehalem")}
CHIPS = ("ascend-910b2", "h100-sxm")
OWN_OP = CHECKOUT / "examples" / "own-op" / "plain_gemm.toml"
MODEL = CHECKOUT / "examples" / "small-model"
SHAPES = 100  # Of each op on each chip.
BATCHES = 100
# Models work in single precision, and a CPU without fused multiply-add rounds more often.
TOLERANCE = 1e-4

Answers = dict[str, list[float]]


def draw_questions() -> dict[str, Any]:
    """Draw shapes and batches once, so that both hosts get the very same."""
    shapes = {}
    for chip in CHIPS:
        profile = profile_or_placeholder(chip)
        shapes[chip] = {
            op: candidates(family, profile, seed=0, draws=SHAPES) for op, family in FAMILIES.items()
        }
        shapes[chip][OWN_OP.stem] = [
            {"m": shape["m"], "n": shape["n"], "k": shape["k"], "dtype": "bf16"}
            for shape in shapes[chip]["gemm"]
        ]
    rng = np.random.default_rng(0)
    return {"shapes": shapes, "batches": [draw_batch(rng) for _ in range(BATCHES)]}


def draw_batch(rng: np.random.Generator) -> list[list[int]]:
    contexts = rng.integers(1, 8000, size=rng.integers(1, 65)).tolist()
    prompt_chunk = rng.integers(1, 2048, size=2).tolist()
    return [*([1, context] for context in contexts), prompt_chunk]


def op_answers(predictor: Predictor, op: str, shapes: list[Any]) -> Iterator[tuple[str, Any]]:
    columns = {name: [shape[name] for shape in shapes] for name in shapes[0]}
    estimates = predictor.estimate_many(op, columns)
    yield "predict", [predictor.predict(op, shape) for shape in shapes]
    yield "quantile", [predictor.predict(op, shape, quantile=0.9) for shape in shapes]
    yield "predict_many", predictor.predict_many(op, columns).tolist()
    yield "estimate_many", [*estimates.low_us.tolist(), *estimates.high_us.tolist()]


def step_answers(step: StepModel, batches: list[Any]) -> Iterator[tuple[str, Any]]:
    times_us = [step.predict(batch) for batch in batches]
    timed = list(zip(batches, times_us, strict=True))
    yield "step", times_us
    chunks = [step.max_tokens_within(1.5 * time_us, batch, limit=8192) for batch, time_us in timed]
    yield "max_tokens_within", chunks
    for batch, time_us in timed:
        step.observe(batch, 1.2 * time_us)
    yield "step after observe", [step.predict(batch) for batch in batches]


def answer(questions: Mapping[str, Any], home: Path) -> Answers:
    """Put the questions to every compiled entry point, and gather the answers by call."""
    warnings.simplefilter("ignore", UnmeasuredWarning)
    found = []
    for chip, shapes_by_op in questions["shapes"].items():
        predictor = Predictor(chip, home=home)
        for op, shapes in shapes_by_op.items():
            found += op_answers(predictor, op, shapes)
    # With no engine, no fixed cost of the host hides the kernels' times.
    step = StepModel(MODEL, CHIPS[0], tp=2, home=home)
    found += step_answers(step, questions["batches"])
    answers: Answers = {}
    for call, values in found:
        answers.setdefault(call, []).extend(values)
    return answers


def answer_in(folder: Path) -> None:
    """The other host's part: read the questions in a folder, and leave a reply there."""
    questions = json.loads((folder / "questions.json").read_text())
    with event.install_recorder("numba:run_pass") as recorder:
        answers = answer(questions, folder)
    reply = {"compiled": bool(recorder.buffer), "answers": answers}
    (folder / "reply.json").write_text(json.dumps(reply))


def ask_other_host(python: str, cpu: str, folder: Path) -> dict[str, Any]:
    # Without an empty list of features, Numba would add this machine's to the named CPU's.
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    for code in (
        "from opperf_ml.workflows import warmup; print(f'compiled in {warmup():.0f} s')",
        "from scripts.check_host import Path, answer_in, sys; answer_in(Path(sys.argv[1]))",
    ):
        subprocess.run([python, "-c", code, folder], cwd=CHECKOUT, env=environment, check=True)
    return json.loads((folder / "reply.json").read_text())


def differences(ours: Answers, theirs: Answers) -> Iterator[str]:
    """Print how far apart each call's answers are, and yield those that are too far."""
    for call, values in ours.items():
        here = np.array(values)
        there = np.array(theirs[call])
        furthest = np.max(np.abs(there - here) / np.maximum(here, 1))
        print(
            f"{call:20}{len(here):6,} answers, {np.mean(here == there):6.1%} the same to the bit,"
            f" at most {furthest:.1e} apart"
        )
        if not furthest <= TOLERANCE:  # NaN fails too.
            yield f"{call} differs by more than {TOLERANCE}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("host", choices=HOSTS)
    parser.add_argument("--python", default=sys.executable, help="the other host's interpreter")
    args = parser.parse_args()
    machine, cpu = HOSTS[args.host]
    python = os.path.abspath(args.python)
    ask_machine = [python, "-c", "import platform; print(platform.machine())"]
    if subprocess.check_output(ask_machine, text=True).strip() != machine:
        parser.error(f"{args.host} needs a --python that runs on {machine}")

    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        workflows.define(OWN_OP, home=home)
        questions = json.dumps(draw_questions())
        (home / "questions.json").write_text(questions)
        reply = ask_other_host(python, cpu, home)
        ours = answer(json.loads(questions), home)

    faults = list(differences(ours, reply["answers"]))
    if reply["compiled"]:
        faults.append("the second process compiled, after `warmup`")
    if faults:
        sys.exit("\n".join(faults))
    print(f"{args.host} gives this machine's answers, from its compile cache")


if __name__ == "__main__":
    main()
