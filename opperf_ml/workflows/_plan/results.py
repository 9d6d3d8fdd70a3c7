"""What `plan` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Candidate:
    """A way to serve the model, and what its simulation gave.

    Attributes:
        tp: The devices in tensor parallel.
        ep: The devices that share out the experts.
        replicas: How many replicas of `tp` devices there are. Groups of ep / tp share experts.
        concurrency: The requests in flight on each replica. For traffic, the most that may be.
        tokens_per_s_per_device: The output tokens a second, for each device. Where `devices=` is
            what there is to fill, idle ones count too.
        low_tokens_per_s_per_device: The low end of that figure's 90% interval.
        high_tokens_per_s_per_device: Its high end.
        ttft_us: The median time to the first token. For traffic, the plan's percentile of it.
        tpot_us: The mean time for each later token. For traffic, the plan's percentile of it.
        unmeasured_share: The share of the time that is in operators not measured on this chip.
        qualifies: Whether it meets the limits.
        servers: How many times to run `vllm serve`.
        flags: The flags of each `vllm serve`.
        devices: The devices that it uses in all.
        machines: The whole machines that those take.
        max_batch_tokens: The most new tokens in one replica's step.
        max_requests: The most requests that one replica runs at once.
        commands: A whole line of shell for each process to start.
        command_roles: For each line, "whole", "prefill" or "decode".
        command_machines: For each line, the machine that runs it, from 0.
        launch_notes: What else to do or know in running those lines.
    """

    tp: int
    ep: int
    replicas: int
    concurrency: int
    tokens_per_s_per_device: float
    low_tokens_per_s_per_device: float
    high_tokens_per_s_per_device: float
    ttft_us: float
    tpot_us: float
    unmeasured_share: float
    qualifies: bool
    servers: int
    flags: str
    devices: int = 0
    machines: int = 0
    max_batch_tokens: int = 0
    max_requests: int = 0
    commands: list[str] = field(default_factory=list, hash=False, repr=False)
    command_roles: list[str] = field(default_factory=list, hash=False, repr=False)
    command_machines: list[int] = field(default_factory=list, hash=False, repr=False)
    launch_notes: list[str] = field(default_factory=list, hash=False, repr=False)


@dataclass(frozen=True)
class PrefillPool:
    """The pool that computes a fleet's prompts.

    Attributes:
        tp: The devices in tensor parallel.
        ep: The devices that share out the experts.
        pp: The pipeline stages.
        replicas: How many replicas there are, counting every data-parallel rank.
        devices: The devices of the whole pool.
        max_batch_tokens: The most new tokens in one replica's step.
        max_requests: The most requests that one replica runs at once.
    """

    tp: int
    ep: int
    pp: int
    replicas: int
    devices: int
    max_batch_tokens: int
    max_requests: int


@dataclass(frozen=True, kw_only=True)
class FleetCandidate(Candidate):
    """A `Candidate` for traffic. With a `prefill` pool, its split and limits are the decode side's.

    An end of the interval is what the same splits need, or serve, if every step is as much faster
    or slower as the 90% interval allows.

    Attributes:
        hardware: The chip's name.
        pp: The pipeline stages of a replica.
        prefill: The pool that computes prompts, or None if every replica does.
        rate: The requests a second that the whole fleet serves.
        fast_devices: The devices at the fast end of the interval.
        slow_devices: Those at the slow end, or None if no number with its budget will then do.
        fast_rate: The rate at the fast end. It differs only in a search for the highest rate.
        slow_rate: That at the slow end, or None if no rate then meets the targets.
        price: The price of its devices, if one was given.
    """

    hardware: str
    pp: int
    prefill: PrefillPool | None
    rate: float
    fast_devices: int
    slow_devices: int | None
    fast_rate: float
    slow_rate: float | None
    price: float | None


@dataclass(frozen=True)
class Plan:
    """The ways of serving a model, ranked.

    Attributes:
        hardware: The chip's name. Of several, the leader's.
        devices: How many devices were planned for. In a search for the fewest, the leader's.
        best: Each split's best candidate that meets the limits, the leader first.
        tied: How many of those, the leader included, cannot be told from the leader.
        failure: Why `best` is empty, or None if it is not.
        do_not_fit: The "tp", "ep" and "weights_bytes" of each split with no room for a request.
        candidates: All that were simulated. For traffic, those confirmed on all of it.
    """

    hardware: str
    devices: int
    best: list[Candidate]
    tied: int
    failure: str | None
    do_not_fit: list[dict[str, int]]
    candidates: list[Candidate] = field(repr=False)


@dataclass(frozen=True)
class FleetPlan(Plan):
    """A `Plan` for traffic, whose candidates are each a `FleetCandidate`.

    Attributes:
        goal: "fewest_devices" or "highest_rate".
        percentile: The share of the requests, in percent, that has to meet each target.
        ttft_target_us: The target for the time to the first token, if there is one.
        tpot_target_us: The target for a request's mean time for each later token, if there is one.
        requests: How many the leader was confirmed on.
        stock: With `deadlines=`, the best candidate under the engine's own scheduler, if any.
        saved_devices: What the leader saves against that one, in a search for the fewest.
        warnings: What the answer may not seem to say. They are also logged.
    """

    best: list[FleetCandidate]  # type: ignore[assignment]  # A list's type may not be narrowed.
    candidates: list[FleetCandidate] = field(repr=False)  # type: ignore[assignment]
    goal: str
    percentile: float
    ttft_target_us: float | None
    tpot_target_us: float | None
    requests: int
    stock: FleetCandidate | None
    saved_devices: int | None
    warnings: list[str]
