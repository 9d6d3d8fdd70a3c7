"""The time of a whole step, the largest chunk that fits a budget, and learning from measured steps."""

import math
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.llm.batches import Batch, checked_batch, packed_batch, refusal
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.correction import Correction, Step
from opperf_ml.llm.correction_file import read_correction, write_correction
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.pricing import Pricing, StepPart
from opperf_ml.serving.catalogue import Catalogue
from opperf_ml.serving.checks import checked_quantile, notice_unmeasured

_LIMIT, _CACHED, _ALIGN = Size("limit", least=0, most=2**63), Size("cached", least=0), Size("align")


class StepModel:
    """One model on one chip. Loading does all the compiling, and any thread may then call it.

    A batch is a list of (new tokens, cached tokens), one pair for each request.
    """

    def __init__(
        self,
        config: GivenConfig,
        hardware: PathOrName | None = None,
        tp: int = 1,
        ep: int = 1,
        dtype: str | None = None,
        *,
        home: PathOrName | None = None,
        strict: bool = False,
    ) -> None:
        """`config` is a Hugging Face config.json, its folder or its contents. With `strict`, loading raises if an
        operator would be transferred or analytical."""
        self._settings, self._home, self._strict = read_config(config), Home.find(home), strict
        catalogue = Catalogue(self._home)
        profile = catalogue.hardware(hardware)
        self._given = hardware or profile.name
        self._pricing = self._load(Deployment.of(self._settings, profile, tp, ep, dtype), catalogue)
        self._correction = Correction()

    @property
    def hardware(self) -> str:
        return self._pricing.deployment.hardware.name

    @property
    def dtype(self) -> str:
        return self._pricing.deployment.dtype

    @property
    def observations(self) -> int:
        return self._correction.observations

    def predict(self, batch: Batch, *, quantile: float | None = None) -> float:
        """Microseconds. An empty batch takes none."""
        # Each is read once: that keeps its memory alive while another thread reloads or observes.
        pricing, correction = self._pricing, self._correction
        level, margin = (0.0, 1.0) if quantile is None else correction.at_quantile(checked_quantile(quantile))
        packed = packed_batch(batch)
        address, length = packed.buffer_info()
        if not length:
            return 0.0
        time_us = pricing.kernels.step_us(pricing.address, correction.address, address, length // 2, level)[0]
        if not time_us > 0:
            raise refusal(packed)
        return time_us * margin

    def max_tokens_within(
        self,
        budget_us: float,
        running: Batch = (),
        *,
        limit: int,
        cached: int = 0,
        align: int = 1,
        quantile: float | None = None,
    ) -> int:
        """The most new tokens, for one more request with `cached` done and `limit` to go, whose step beside
        `running` takes at most `budget_us`. It is a multiple of `align`, or `limit` itself; 0 if nothing fits."""
        pricing, correction = self._pricing, self._correction
        level, margin = (0.0, 1.0) if quantile is None else correction.at_quantile(checked_quantile(quantile))
        if not (isinstance(budget_us, Real) and budget_us == budget_us):
            raise UsageError(f"budget_us is {budget_us!r:.60}; it must be a number of microseconds")
        cached, align = _CACHED.encode(cached), _ALIGN.encode(align)
        limit, room = _LIMIT.encode(limit), LARGEST_SIZE - cached
        packed = packed_batch(running)
        address, length = packed.buffer_info()
        chunk = pricing.kernels.largest_chunk(
            *(pricing.address, correction.address, address, length // 2, level, margin),
            *(float(budget_us), limit if limit <= room else room // align * align, float(cached), align),
        )
        if chunk < 0:
            raise refusal(packed)
        return chunk

    def observe(self, batch: Batch, measured_us: float) -> None:
        """Learn from one measured step. Of two calls at the same moment, one may go unlearned."""
        if not (isinstance(measured_us, Real) and 0 < float(measured_us) < math.inf):
            raise UsageError(f"measured_us is {measured_us!r:.60}; it must be a positive number of microseconds")
        pricing, correction = self._pricing, self._correction
        packed = packed_batch(batch)
        address, length = packed.buffer_info()
        if not length:
            return
        requests = length // 2
        time_us, tokens, *times = pricing.kernels.step_us(pricing.address, correction.address, address, requests, 0.0)
        if not time_us > 0:
            raise refusal(packed)
        self._correction = correction.after(Step(tokens, requests, *times), float(measured_us))

    def breakdown(self, batch: Batch) -> list[StepPart]:
        """The parts that `predict` sums, in the order they run. What `observe` has learned is the last."""
        requests = checked_batch(batch)
        parts, step_us = list(self._pricing.parts(requests)), self.predict(requests)
        if parts and self.observations:
            learned_us = step_us - sum(part.time_us for part in parts)
            parts.append(StepPart("correction", "", 1, learned_us, 0.0, "observed", ()))
        return [replace(part, share=part.time_us / step_us) for part in parts]

    def save_correction(self, path: PathOrName) -> None:
        write_correction(arguments.path("path", path), self._correction, self._pricing.deployment)

    def load_correction(self, path: PathOrName) -> None:
        """Go on from a correction that was saved for the same model, chip, split and dtype."""
        self._correction = read_correction(arguments.path("path", path), self._pricing.deployment)

    def reload(self) -> None:
        """Take up retrained models, and keep the correction. If this fails, the loaded ones stay."""
        catalogue = Catalogue(self._home)
        deployment = replace(self._pricing.deployment, hardware=catalogue.hardware(self._given))
        self._pricing = self._load(deployment, catalogue)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the models afresh: addresses mean nothing in another process."""
        on = self._pricing.deployment
        make = partial(StepModel, home=self._home.root, strict=self._strict)
        return make, (self._settings, self._given, on.tp, on.ep, on.dtype), {"_correction": self._correction}

    def __repr__(self) -> str:
        on = self._pricing.deployment
        return f"<StepModel of {on.model.layers} layers on {self.hardware}, tp={on.tp}, ep={on.ep}, {on.dtype}>"

    def _load(self, deployment: Deployment, catalogue: Catalogue) -> Pricing:
        pricing = Pricing(deployment, catalogue)
        for op, source in pricing.sources():
            notice_unmeasured(op, deployment.hardware.name, source, self._strict)
        return pricing
