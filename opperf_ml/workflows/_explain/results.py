"""What `explain` returns."""

from typing import Any, TypedDict

from opperf_ml.ops import Shape


class WorkTerm(TypedDict):
    """One kind of work in the roofline, such as arithmetic or memory traffic.

    Attributes:
        at_peak_us: Its time at the chip's peak rate.
        overlapped_us: Its fitted cost among the terms that run at once, where the largest limits.
        serial_us: Its fitted cost that is added on top.
    """

    at_peak_us: float
    overlapped_us: float
    serial_us: float


class ExplainedStage(TypedDict):
    """One stage of the DeepSeek layer that an op is part of.

    Attributes:
        name: The stage's name.
        flops: Its arithmetic.
        bytes: The least bytes that it moves.
    """

    name: str
    flops: float
    bytes: float


class Rates(TypedDict):
    """The least work over the predicted time, beside the chip's peaks.

    Attributes:
        tflops: The arithmetic that is achieved on the matrix units.
        peak_tflops: The chip's peak for the dtype, or None if its profile lists none.
        gb_s: The bandwidth that is achieved. Data in the cache can beat the peak.
        peak_gb_s: That of the chip's memory, or of its links for an op across devices. It is None
            if the profile lists none.
    """

    tflops: float
    peak_tflops: float | None
    gb_s: float
    peak_gb_s: float | None


class CoreUse(TypedDict):
    """How the kernel's tasks are expected to fill the cores.

    Attributes:
        tile: The rows and the columns of a matrix product's tile, or else an empty list.
        tasks: The pieces of work that the cores share.
        cores: The cores.
        waves: The rounds in which they get through the tasks.
        idle_share: The share of the waves' places that hold no task.
        padding_share: The share of the tiles' area that is padding.
    """

    tile: list[int]
    tasks: int
    cores: int
    waves: int
    idle_share: float
    padding_share: float


class MeasuredShape(TypedDict):
    """A shape that was measured.

    Attributes:
        shape: Every field of it.
        measured_us: Its time, or None if only a model records that it was measured.
        timed_by: How that time was taken.
        predicted_us: Its prediction.
    """

    shape: Shape
    measured_us: float | None
    timed_by: str
    predicted_us: float


class Cliff(TypedDict):
    """A size at which one more makes the predicted time jump.

    Attributes:
        field: The field that has this size.
        size: The last size before the jump.
        below_us: The time at that size.
        above_us: The time at one more.
        changes: What changes in `CoreUse` there, each as the value below and the value above.
        cause: The cost that grows the most, as in `Explanation.parts_us`.
    """

    field: str
    size: int
    below_us: float
    above_us: float
    changes: dict[str, Any]
    cause: str


class Explanation(TypedDict):
    """The result of `explain`.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        shape: Every field of the shape, with the defaults filled in.
        regime: The group of the op's shapes that run the same kernel as this one, such as "bf16".
        answered_by: Whose model answered: this chip's, another's, or none.
        timed_by: How the measurements behind that model were timed, or "" if there are none.
        flops: The least arithmetic on the matrix units.
        bytes: The least bytes moved.
        stages: For an op of a DeepSeek layer, the work of each stage. Otherwise it is empty.
        tiling: How each kernel that we know would divide the work, by the kernel's name.
        features: What the corrections read, by name.
        terms: The roofline's work terms, by name.
        empirical_terms: The terms that were found by fitting, and are no documented fact.
        launch_us: The device's fixed cost of a call.
        host_floor_us: The host's cost of a call, which overlaps the device's work.
        limited_by: The largest cost: a term's name, "launch" or "host".
        roofline_us: The time before the corrections.
        corrections_pct: By how many percent each correction moves that time, one after another.
        predicted_us: The prediction.
        low_us: The lower end of its 90% interval.
        high_us: The upper end.
        source: "model", "extrapolated", "transferred" or "analytical".
        unmeasured: If it is one of the last two, what is missing and how to measure it. Else "".
        should_run: False for a variant that `best_variants` leaves out at this shape.
        bound: The kind of cost that takes the most time, such as "memory traffic".
        parts_us: Times that add up to the prediction: by kind of cost, and then by term. The last
            kind is "corrections", which may be negative.
        rates: The arithmetic and the bandwidth that are achieved.
        core_use: How the work fills the cores, or None for an op whose tasks we do not know.
        nearest: Up to three measured shapes of the same regime, the nearest first.
        cliff: The nearest cliff from half the op's main size to twice it, if there is one.
        meanings: What each name means, under "tiling", "features", "terms" and "corrections".
    """

    op: str
    hardware: str
    shape: Shape
    regime: str
    answered_by: str
    timed_by: str
    flops: float
    bytes: float
    stages: list[ExplainedStage]
    tiling: dict[str, dict[str, Any]]
    features: dict[str, float]
    terms: dict[str, WorkTerm]
    empirical_terms: list[str]
    launch_us: float
    host_floor_us: float
    limited_by: str
    roofline_us: float
    corrections_pct: dict[str, float]
    predicted_us: float
    low_us: float
    high_us: float
    source: str
    unmeasured: str
    should_run: bool
    bound: str
    parts_us: dict[str, dict[str, float]]
    rates: Rates
    core_use: CoreUse | None
    nearest: list[MeasuredShape]
    cliff: Cliff | None
    meanings: dict[str, dict[str, str]]
