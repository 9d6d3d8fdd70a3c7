"""The time of `ReplicaModel.forecast` with 64 requests running and 8 waiting.

    python experiments/forecast_speed.py [--calls 300] [--rounds 9]

No two calls of a round see the same replica. Each figure is the median over the rounds, in CPU
time. It is also given in calls of `StepModel.predict` on the 64 decodes, timed in the same round.
"""

import statistics
import warnings
from functools import partial

from command_line import parser_for
from goodput_loads import azure, mixed
from public_data import data_folder
from step_speed import Call, mean_us

from opperf_ml import ReplicaModel, StepModel, UnmeasuredWarning

RUNNING = 64
WAITING = 8
TARGET_US = 200
# Each has a load, and keywords of the replica and of the forecast.
CASES = {
    "Azure's lengths": (azure, {}, {}),
    "mixed lengths": (mixed, {}, {}),
    "mixed lengths, at a quantile": (mixed, {}, {"quantile": 0.9}),
    "mixed lengths, 512 tokens a step": (mixed, {"max_batch_tokens": 512}, {}),
    "mixed lengths, every seat taken": (mixed, {"max_requests": RUNNING}, {}),
}


def calls_on(
    step: StepModel, replica: ReplicaModel, lengths: list[int], **keywords: float
) -> tuple[Call, Call]:
    """Prepare a forecast, and a prediction of its decodes."""
    running = [(1, tokens) for tokens in lengths[:RUNNING]]
    *waiting, prompt_tokens = lengths[RUNNING : RUNNING + WAITING + 1]
    forecast = partial(replica.forecast, prompt_tokens, running=running, waiting=waiting)
    return partial(forecast, **keywords), partial(step.predict, running)


def report(name: str, forecasts: list[Call], predictions: list[Call], rounds: int) -> None:
    forecast_us = []
    ratios = []
    for _ in range(rounds):
        forecast_us.append(mean_us(forecasts))
        ratios.append(forecast_us[-1] / mean_us(predictions))
    print(
        f"{name:<36}{statistics.median(forecast_us):7.1f} us = {statistics.median(ratios):5.1f}"
        f" predictions (target {TARGET_US} us)"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--calls", type=int, default=300, help="how many are in a round")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UnmeasuredWarning)
    config = data_folder() / "steps/configs/Qwen3-32B.json"
    step = StepModel(config, "ascend-910b3", tp=4, engine="vllm")
    for name, (load, limits, keywords) in CASES.items():
        replica = ReplicaModel(step, **limits)
        lengths = load(args.calls * (RUNNING + WAITING + 1), 0)["input_tokens"]
        views = lengths.reshape(args.calls, -1).tolist()
        calls = [calls_on(step, replica, view, **keywords) for view in views]
        forecasts, predictions = map(list, zip(*calls, strict=True))
        report(name, forecasts, predictions, args.rounds)


if __name__ == "__main__":
    main()
