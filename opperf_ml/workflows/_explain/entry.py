"""The call `explain`, which gathers what is known of one prediction."""

from opperf_ml.bundle.timing import MEASURED, SERVING, TIMINGS
from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.ops import Shape
from opperf_ml.ops.family import GivenShape
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import TRANSFERRED
from opperf_ml.query.unmeasured import unmeasured_message
from opperf_ml.query.variants import can_run
from opperf_ml.workflows._explain.cliff import nearest_cliff
from opperf_ml.workflows._explain.nearest import nearest_measured
from opperf_ml.workflows._explain.results import Cliff, Explanation
from opperf_ml.workflows._explain.workings import Workings


def explain(
    op: str,
    shape: GivenShape,
    *,
    hardware: PathOrName | None = None,
    timing: str = MEASURED,
    home: PathOrName | None = None,
) -> Explanation:
    """Say what limits a kernel, and show every intermediate behind its prediction.

    Args:
        op: The op's name, such as "gemm".
        shape: A tuple of the required fields, a dict of fields, or a named shape.
        hardware: A chip's name or a profile's path. The default is `Predictor`'s.
        timing: "measured", as the measurements behind the model would be, or "serving", as
            inside a running model.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        A dict of every intermediate, which can be written as JSON.

    Example:
        >>> from opperf_ml import workflows
        >>> explanation = workflows.explain("gemm", (128, 4096, 7168), hardware="ascend-910b2")
        >>> explanation["regime"], explanation["flops"]
        ('bf16', 7516192768.0)
        >>> explanation["limited_by"] in explanation["terms"]
        True
        >>> explanation["bound"], explanation["core_use"]["waves"]
        ('memory traffic', 1)
    """
    catalogue = Catalogue(Home.find(home))
    family = catalogue.family(op)
    profile = catalogue.hardware(hardware)
    complete_shape = family.shape(shape, profile)
    timing = arguments.one_of("timing", timing, TIMINGS)
    loaded = catalogue.load(family, profile, timing)
    return _explanation(loaded, complete_shape, timing == SERVING, catalogue.home)


def _explanation(loaded: LoadedFamily, shape: Shape, serving: bool, home: Home) -> Explanation:
    workings = Workings(loaded, shape, serving)
    answer = workings.answer
    model = workings.resolved.model
    roofline = workings.layer.roofline
    regime = loaded.family.regime(shape)
    limit = workings.limit()
    is_unmeasured = answer.least_trusted_code >= TRANSFERRED
    return Explanation(
        op=loaded.family.name,
        hardware=loaded.hardware.name,
        shape=shape,
        regime=regime,
        answered_by=workings.resolved.origin,
        timed_by=model.timing.name if model.timing else "",
        flops=workings.description.flops.item(),
        bytes=workings.description.bytes.item(),
        stages=workings.stages(),
        tiling=workings.tiling,
        features=workings.features,
        terms=workings.terms(),
        empirical_terms=workings.empirical_terms(),
        launch_us=roofline.launch_us + roofline.floor_us,
        host_floor_us=roofline.host_us,
        limited_by=limit.term,
        roofline_us=roofline.time_us(workings.description).item(),
        corrections_pct=workings.corrections_pct(),
        predicted_us=workings.predicted_us,
        low_us=answer.low_us.item(),
        high_us=answer.high_us.item(),
        source=answer.sources.item(),
        unmeasured=unmeasured_message(loaded, regime) if is_unmeasured else "",
        should_run=_should_run(loaded, shape),
        bound=limit.kind,
        parts_us=workings.parts_us(),
        rates=workings.rates(),
        core_use=workings.core_use(),
        nearest=nearest_measured(loaded, model, shape, home),
        cliff=_cliff(loaded, shape, serving),
        meanings=workings.meanings(),
    )


def _should_run(loaded: LoadedFamily, shape: Shape) -> bool:
    family = loaded.family
    return not family.tunable or bool(can_run(loaded, family.encode([shape])).item())


def _cliff(loaded: LoadedFamily, shape: Shape, serving: bool) -> Cliff | None:
    sides = nearest_cliff(loaded, shape)
    if sides is None:
        return None
    below, above = (Workings(loaded, side, serving) for side in sides)
    use_below = dict(below.core_use() or {})
    use_above = dict(above.core_use() or {})
    costs_below_us = below.costs_us()
    growth_us = {name: us - costs_below_us.get(name, 0) for name, us in above.costs_us().items()}
    return Cliff(
        field=loaded.family.sweep,
        size=sides[0][loaded.family.sweep],
        below_us=below.predicted_us,
        above_us=above.predicted_us,
        changes={
            name: [value, use_above[name]]
            for name, value in use_below.items()
            if value != use_above[name]
        },
        cause=max(growth_us, key=growth_us.__getitem__),
    )
