"""The call `audit`, which reads a profile, accounts for its time and judges its kernels."""

from collections import defaultdict
from typing import Any

from opperf_ml.bundle.timing import SERVING
from opperf_ml.core import arguments
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table
from opperf_ml.importers.cann.bounds import GivenSizes
from opperf_ml.importers.profile_calls import KernelCalls
from opperf_ml.llm.config import GivenConfig
from opperf_ml.llm.options import OPTION_NAMES
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import step_model
from opperf_ml.workflows._audit.accounts import accounts_of
from opperf_ml.workflows._audit.beside_step import compare_step
from opperf_ml.workflows._audit.judging import judge_op
from opperf_ml.workflows._audit.reading import read_profile
from opperf_ml.workflows._audit.results import Audited


def audit(
    profile: Table,
    *,
    hardware: PathOrName | None = None,
    home: PathOrName | None = None,
    context: int | None = None,
    expert_tokens: float | None = None,
    model: GivenConfig | None = None,
    **step_options: Any,
) -> Audited:
    """List the kernels of a profile that run slower than predicted, or would gain from padding.

    A profile records neither context lengths nor the experts' loads. Unless they are given, a
    kernel that needs them is held against the range of times that its tensors allow.

    Args:
        profile: A kernel_details.csv, a profiler's database, their folder, or a DataFrame of one.
        hardware: The chip that was profiled. The default is `Predictor`'s.
        home: The folder of measurements and models. The default is `Predictor`'s.
        context: The mean number of tokens that a decoding request attended to.
        expert_tokens: The mean number of rows that one expert got in a call.
        model: The config of the model that was served. The result then has the profile's step
            beside the step model's, and routing is taken to be even.
        **step_options: How it was served: `StepModel`'s options, such as `tp` and `ep`, or a launch
            line as `command`.

    Returns:
        The kernels, ranked by the time that they lose, and an account of the time not judged.

    Raises:
        DataError: The profile cannot be read, or holds none of our ops.
        UsageError: An option is not allowed.
    """
    arguments.known_keywords(step_options, (*OPTION_NAMES, "command"), audit)
    if context is not None:
        context = arguments.whole("context", context, most=LARGEST_SIZE)
    if expert_tokens is not None:
        expert_tokens = arguments.positive("expert_tokens", expert_tokens, most=LARGEST_SIZE)
    catalogue = Catalogue(Home.find(home))
    chip = catalogue.hardware(hardware)
    step = None
    if model is not None or any(value is not None for value in step_options.values()):
        step = step_model(model, hardware, home, step_options)
    given = GivenSizes(context, expert_tokens, ep=step.ep if step else None)
    accounts = accounts_of(read_profile(profile, chip, catalogue.home, given))

    groups = _by_op(accounts.work)
    models = {op: catalogue.load(FAMILIES[op], chip, SERVING) for op in groups}
    judgements = {op: judge_op(models[op], groups[op]) for op in groups}
    kernels = [kernel for judgement in judgements.values() for kernel in judgement.kernels]
    ranged = [kernel for judgement in judgements.values() for kernel in judgement.ranged]

    judged_us = sum(sum(calls.times_us) for calls in accounts.work)
    working_us = judged_us + sum(kernel.time_us for kernel in accounts.unjudged)
    return Audited(
        hardware=chip.name,
        judged_share=judged_us / working_us,
        levels={op: judgement.level for op, judgement in judgements.items()},
        kernels=sorted(kernels, key=lambda kernel: -kernel.lost_us),
        working_us=working_us,
        waiting_us=sum(kernel.time_us for kernel in accounts.waiting),
        ranged_share=sum(kernel.calls * kernel.measured_us for kernel in ranged) / working_us,
        ranged=sorted(ranged, key=lambda kernel: -kernel.calls * kernel.measured_us),
        waiting=accounts.waiting,
        unjudged=accounts.unjudged,
        step=compare_step(step, accounts, models) if step else None,
    )


def _by_op(work: list[KernelCalls]) -> dict[str, list[KernelCalls]]:
    groups = defaultdict(list)
    for calls in work:
        groups[calls.op].append(calls)
    return groups
