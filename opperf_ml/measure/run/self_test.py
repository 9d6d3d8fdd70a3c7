"""Checking that a device computes what the CPU does, on a tiny shape for each path of an op."""

from collections.abc import Iterator
from dataclasses import dataclass

from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.jobs import Job, TimingMethod
from opperf_ml.measure.run.options import DEFAULT_TIMEOUT_S
from opperf_ml.measure.run.worker import Measurer, failure_text
from opperf_ml.ops import Family, Shape


@dataclass(frozen=True)
class Check:
    """The result of checking one shape.

    Attributes:
        op: The op's name.
        shape: Every field of the shape.
        status: "ok", "failed" or "skipped".
        detail: The figures of a check that passed, or else the cause.
        error: How far the result is from the CPU's, relative to it.
        latency_us: The shape's time, if the check passed.
    """

    op: str
    shape: Shape
    status: str
    detail: str
    error: float | None = None
    latency_us: float | None = None


def check_family(
    measurer: Measurer, family: Family, hardware: Hardware, method: TimingMethod
) -> Iterator[Check]:
    """Check each example shape of the op's workload, and time those that come out right."""
    for job in _example_jobs(measurer, family, hardware):
        if job.objection:
            yield Check(family.name, job.shape, "skipped", job.objection)
        else:
            yield _check(measurer, family.name, job, method)


def _example_jobs(measurer: Measurer, family: Family, hardware: Hardware) -> Iterator[Job]:
    """The examples as jobs. `jobs.screen` would load compiled code, which a check does not need."""
    examples = measurer.request({"do": "examples", "op": family.name}, DEFAULT_TIMEOUT_S)
    shapes = [family.shape(example, hardware) for example in examples["shapes"]]
    request = {"do": "screen", "op": family.name, "shapes": shapes}
    screened = measurer.request(request, DEFAULT_TIMEOUT_S)
    for index, shape in enumerate(shapes):
        _, moved_bytes = family.work(family.as_record(shape))
        yield Job(
            shape=shape,
            regime=family.regime(shape),
            objection=screened["objections"][index],
            memory_bytes=screened["memory_bytes"][index],
            moved_bytes=moved_bytes,
            nominal_us=0.0,
        )


def _check(measurer: Measurer, op: str, job: Job, method: TimingMethod) -> Check:
    compared = measurer.request(method.message(op, [job], "check"), DEFAULT_TIMEOUT_S)
    if "failure" in compared:
        return Check(op, job.shape, "failed", failure_text(compared))
    error = compared["error"]
    tolerance = compared["tolerance"]
    if not error <= tolerance:  # Written so that NaN fails.
        detail = f"the result is {error:.1%} from the CPU's; {tolerance:.0%} is allowed"
        return Check(op, job.shape, "failed", detail)

    timed = measurer.request(method.message(op, [job]), method.time_limit_s(DEFAULT_TIMEOUT_S))
    if "failure" in timed:
        return Check(op, job.shape, "failed", failure_text(timed), error)
    latency_us = timed["timings"][0]["latency_us"]
    detail = f"{latency_us:.1f} us by {method.timer}, error {error:.2%}"
    return Check(op, job.shape, "ok", detail, error, latency_us)
