"""What `audit` returns."""

from dataclasses import dataclass, field
from typing import TypedDict

from opperf_ml.ops import Shape


class Padding(TypedDict):
    """A larger shape that would run faster.

    Attributes:
        shape: The padded shape.
        expected_us: The time that a call would then take.
    """

    shape: Shape
    expected_us: float


@dataclass(frozen=True)
class AuditedKernel:
    """The calls of one kernel at one shape. A few stragglers among them are listed apart.

    Where the profile leaves a size open, the shape is the slowest that the calls may have had. The
    time lost is then the least that it can be.

    Attributes:
        name: The kernel's type in the profile, or else the op.
        op: The op's name.
        shape: The shape of the calls.
        calls: How many there were.
        measured_us: The mean time of a call, without any waiting for other ranks.
        expected_us: The predicted time of a call, moved to the op's level in the profile.
        low_us: The lower end of the 90% interval.
        high_us: The upper end.
        source: The prediction's source, such as "model" or "transferred".
        lost_us: The time beyond the expected, summed over all the calls.
        marked: Whether the mean time is above the interval.
        limited_by: The largest cost of the shape, as `explain` names it.
        padded: A larger shape that would be a tenth faster or more, if there is one.
        bound: The kind of cost that takes the most time, as `explain` names it.
        open_fields: The fields of the shape that the profile leaves open.
    """

    name: str
    op: str
    shape: Shape
    calls: int
    measured_us: float
    expected_us: float
    low_us: float
    high_us: float
    source: str
    lost_us: float
    marked: bool
    limited_by: str
    padded: Padding | None
    bound: str = ""
    open_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class RangedKernel:
    """Calls of one kernel that lack a size, and the range of times that their tensors allow.

    Attributes:
        name: The kernel's type in the profile.
        op: The op's name.
        calls: How many there were.
        measured_us: The mean time of a call.
        quickest: The quickest shape that they may have had.
        slowest: The slowest.
        quickest_us: The predicted time of the quickest shape.
        slowest_us: That of the slowest.
    """

    name: str
    op: str
    calls: int
    measured_us: float
    quickest: Shape
    slowest: Shape
    quickest_us: float
    slowest_us: float


@dataclass(frozen=True)
class KernelTime:
    """Some time that the calls of one kernel took, and that is not judged.

    Attributes:
        name: The kernel's type in the profile.
        calls: How many calls it is spread over.
        time_us: The time of them all.
        reason: Why it is not judged.
    """

    name: str
    calls: int
    time_us: float
    reason: str


@dataclass(frozen=True)
class ComparedPart:
    """One part of a step, in the profile and in the step model.

    Attributes:
        name: What the part does, such as "qkv projection".
        profile_us: Its working time in the profile's mean step.
        predicted_us: Its time in `StepModel.breakdown`.
    """

    name: str
    profile_us: float
    predicted_us: float


@dataclass(frozen=True)
class ComparedStep:
    """The profile's mean step beside the step model's, in the device's time alone.

    Attributes:
        steps: How many steps the profile holds, going by its calls of attention.
        profile_us: The working time of its mean step.
        predicted_us: The sum of the step model's operators, for the same batches.
        waiting_us: The time that its mean step also spends waiting for other ranks.
        context_is_inferred: Whether a context was chosen so that attention takes its measured
            time. The two sides then agree on attention whatever the truth.
        parts: The parts, with the largest difference first.
    """

    steps: float
    profile_us: float
    predicted_us: float
    waiting_us: float
    context_is_inferred: bool
    parts: list[ComparedPart]


@dataclass(frozen=True)
class Audited:
    """The result of `audit`.

    Attributes:
        hardware: The chip that the profile was judged as.
        judged_share: The share of the working time that is in kernels that were judged.
        levels: By op, the median of measured over predicted time. It is 1 for an op with too few
            shapes to tell.
        kernels: Those that are slower than expected or worth padding, the most time lost first.
        working_us: The profile's device time, less its waiting.
        waiting_us: The time that its kernels spent waiting for other ranks.
        ranged_share: The share of the working time that was judged only against a range.
        ranged: Those kernels, the longest in all first.
        waiting: The waiting of each kernel, the longest first.
        unjudged: The working time that was not judged, the longest first.
        step: Given a model, the profile's step beside the step model's.
    """

    hardware: str
    judged_share: float
    levels: dict[str, float]
    kernels: list[AuditedKernel] = field(repr=False)
    working_us: float = 0.0
    waiting_us: float = 0.0
    ranged_share: float = 0.0
    ranged: list[RangedKernel] = field(default_factory=list, repr=False)
    waiting: list[KernelTime] = field(default_factory=list, repr=False)
    unjudged: list[KernelTime] = field(default_factory=list, repr=False)
    step: ComparedStep | None = field(default=None, repr=False)
