"""Running a tiny shape down each path of each workload, and comparing its result with the CPU's."""

from collections.abc import Iterator
from dataclasses import dataclass

from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.jobs import Job, Method
from opperf_ml.measure.run.options import DEFAULT_TIMEOUT_S
from opperf_ml.measure.run.worker import Station
from opperf_ml.ops import Family, Shape


@dataclass(frozen=True)
class Check:
    op: str
    shape: Shape
    status: str  # ok, failed or skipped
    detail: str
    error: float | None = None  # Relative to the CPU's result.
    latency_us: float | None = None


def check_family(
    station: Station, family: Family, hardware: Hardware, method: Method
) -> Iterator[Check]:
    examples = station.request({"do": "examples", "op": family.name}, DEFAULT_TIMEOUT_S)["shapes"]
    shapes = [family.shape(example, hardware) for example in examples]
    screened = station.request(
        {"do": "screen", "op": family.name, "shapes": shapes}, DEFAULT_TIMEOUT_S
    )
    for shape, objection, memory in zip(
        shapes, screened["objections"], screened["memory_bytes"], strict=True
    ):
        job = Job(
            shape,
            family.regime(shape),
            objection,
            memory,
            family.work(family.as_record(shape))[1],
            0.0,
        )
        yield (
            Check(family.name, shape, "skipped", objection)
            if objection
            else _check(station, family.name, job, method)
        )


def _check(station: Station, op: str, job: Job, method: Method) -> Check:
    reply = station.request(method.order(op, [job], "check"), DEFAULT_TIMEOUT_S)
    error = reply.get("error")
    if error is not None and not error <= reply["tolerance"]:  # Written so that NaN fails.
        return Check(
            op,
            job.shape,
            "failed",
            f"the result is {error:.1%} from the CPU's; {reply['tolerance']:.0%} is allowed",
        )
    if error is not None:
        reply = station.request(method.order(op, [job]), method.time_limit_s(DEFAULT_TIMEOUT_S))
    if "failure" in reply:
        return Check(op, job.shape, "failed", "{kind}: {reason}".format(**reply["failure"]), error)
    latency_us = reply["timings"][0]["latency_us"]
    return Check(
        op,
        job.shape,
        "ok",
        f"{latency_us:.1f} us by {method.timer}, error {error:.2%}",
        error,
        latency_us,
    )
