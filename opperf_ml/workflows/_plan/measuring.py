"""The commands that would replace a plan's estimates with measurements."""

import math
import os
from typing import NamedTuple

from opperf_ml.llm.backends.launcher import Word
from opperf_ml.llm.commands.shell import model_word, shell_words
from opperf_ml.llm.options import OPERATOR_OPTION_NAMES, DeploymentOptions
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._plan.proposal import Proposal
from opperf_ml.workflows._plan.question import Question

_BENCHMARK_REQUESTS = 200
_RESULT_FILE = "bench.json"


class Measurement(NamedTuple):
    purpose: str
    commands: list[str]


def measurements(question: Question, leader: Proposal) -> list[Measurement]:
    model_and_chip = _model_and_chip(question, leader)
    trainings = dict.fromkeys(_training(model_and_chip, step) for step in leader.steps)
    operators = Measurement(
        "To measure the operators, run this on one machine with that chip, and plan again.",
        list(trainings),
    )
    # A benchmark sends whole requests, so it cannot measure a server that only decodes.
    if leader.trial.role is not Role.WHOLE or leader.steps[0].engine != "vllm":
        return [operators]
    serving = Measurement(
        "To correct the whole server, save the first launch line above as server.sh, start it, and"
        " run these. Then plan again with --correction correction.json.",
        [_benchmark(question, leader), _fit(model_and_chip)],
    )
    return [operators, serving]


def _model_and_chip(question: Question, leader: Proposal) -> list[Word]:
    """The flags name both as the user did, since a profile in a file is not known by its name."""
    name = question.subject.name
    model: list[Word] = [f"--model={os.fspath(name)}"] if name else ["--model", model_word(None)]
    return [*model, f"--hardware={os.fspath(leader.offer.given or leader.offer.chip.name)}"]


def _training(model_and_chip: list[Word], step: StepModel) -> str:
    deployment = step._deployment
    words: list[Word] = ["opperf-ml", "train", *model_and_chip]
    for name in OPERATOR_OPTION_NAMES:
        value = getattr(deployment.options, name)
        if value != getattr(DeploymentOptions(), name):
            flag = "--" + name.replace("_", "-")
            words += [flag] if value is True else [flag, str(value)]
    kind = "npu" if deployment.hardware.vendor == "ascend" else "cuda"
    last = min(step.devices // step.pp, int(deployment.hardware.node_devices)) - 1
    words += ["--devices", f"{kind}:0-{last}"] if last else ["--device", f"{kind}:0"]
    return shell_words(words)


def _benchmark(question: Question, leader: Proposal) -> str:
    """One server gets its share of the planned rate, in requests of the mean lengths."""
    traffic = leader.traffic
    rate = leader.candidate.rate / leader.candidate.servers or math.inf
    served_model = model_word(question.subject.name)
    words: list[Word] = ["vllm", "bench", "serve", "--model", served_model]
    words += ["--dataset-name", "random"]
    words += ["--random-input-len", f"{traffic.input_tokens.mean():.0f}"]
    words += ["--random-output-len", f"{traffic.output_tokens.mean():.0f}"]
    words += ["--request-rate", f"{rate:.3g}", "--num-prompts", str(_BENCHMARK_REQUESTS)]
    words += ["--ignore-eos", "--save-result", "--result-filename", _RESULT_FILE]
    return shell_words(words)


def _fit(model_and_chip: list[Word]) -> str:
    opening = shell_words(["opperf-ml", "fit-runs", _RESULT_FILE, *model_and_chip])
    return f'{opening} --command "$(cat server.sh)" --out correction.json'
