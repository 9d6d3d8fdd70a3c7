"""The commands that would replace a plan's estimates with measurements."""

import math
import os
import shlex
from typing import NamedTuple

from opperf_ml.llm.options import OPERATOR_OPTION_NAMES, DeploymentOptions
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._plan.proposal import Proposal
from opperf_ml.workflows._plan.question import Question

_BENCHMARK_REQUESTS = 200
_RESULT_FILE = "bench.json"


class Measurement(NamedTuple):
    purpose: str
    commands: list[str]


def measurements(question: Question, leader: Proposal) -> list[Measurement]:
    model = os.fspath(question.subject.name or "MODEL")
    trainings = dict.fromkeys(_training(model, step) for step in leader.steps)
    operators = Measurement(
        "To measure the operators, run this on one machine with that chip, and plan again.",
        list(trainings),
    )
    if leader.candidate.prefill or leader.steps[0].engine != "vllm":
        return [operators]
    serving = Measurement(
        "To correct the whole server, start the first server above and run these. Then plan again"
        " with --correction correction.json.",
        [_benchmark(model, leader), _fit(model, leader)],
    )
    return [operators, serving]


def _training(model: str, step: StepModel) -> str:
    deployment = step._deployment
    words = ["opperf-ml", "train", f"--model={model}", "--hardware", step.hardware]
    for name in OPERATOR_OPTION_NAMES:
        value = getattr(deployment.options, name)
        if value != getattr(DeploymentOptions(), name):
            flag = "--" + name.replace("_", "-")
            words += [flag] if value is True else [flag, str(value)]
    kind = "npu" if deployment.hardware.vendor == "ascend" else "cuda"
    last = min(step.devices // step.pp, int(deployment.hardware.node_devices)) - 1
    words += ["--devices", f"{kind}:0-{last}"] if last else ["--device", f"{kind}:0"]
    return shlex.join(words)


def _benchmark(model: str, leader: Proposal) -> str:
    """One server gets its share of the planned rate, in requests of the mean lengths."""
    traffic = leader.traffic
    rate = leader.candidate.rate / leader.candidate.servers or math.inf
    words = ["vllm", "bench", "serve", f"--model={model}", "--dataset-name", "random"]
    words += ["--random-input-len", f"{traffic.input_tokens.mean():.0f}"]
    words += ["--random-output-len", f"{traffic.output_tokens.mean():.0f}"]
    words += ["--request-rate", f"{rate:.3g}", "--num-prompts", str(_BENCHMARK_REQUESTS)]
    words += ["--ignore-eos", "--save-result", "--result-filename", _RESULT_FILE]
    return shlex.join(words)


def _fit(model: str, leader: Proposal) -> str:
    candidate = leader.candidate
    line = f"vllm serve {shlex.quote(model)} {candidate.flags}"
    words = ["opperf-ml", "fit-runs", _RESULT_FILE, "--hardware", candidate.hardware]
    return shlex.join([*words, "--command", line, "--out", "correction.json"])
