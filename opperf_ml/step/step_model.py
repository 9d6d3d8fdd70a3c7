"""The time of a whole step, the largest chunk that fits a budget, and learning from measured steps."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UnmeasuredWarning, UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import MEMORY_SHARE, RESERVE_BYTES, Memory, memory_of
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import checked_quantile, notice_unmeasured
from opperf_ml.query.records import SOURCES
from opperf_ml.step.batch import Batch, checked_batch, checked_others, packed_batch, refusal
from opperf_ml.step.breakdown import StepPart, device_parts
from opperf_ml.step.correction import prior as intervals
from opperf_ml.step.correction.apply import Step
from opperf_ml.step.correction.file import read_correction, write_correction
from opperf_ml.step.correction.kalman import Correction
from opperf_ml.step.packed_step import Pricing, measured_kernels, room_for

_LIMIT, _CACHED, _ALIGN = Size("limit", least=0, most=2**63), Size("cached", least=0), Size("align")
_IMPOSSIBLY_FAST = 100
_PROMPT_TOKENS = 1 + Step._fields.index("prompt_tokens")  # Its place in what the kernel returns.


class StepModel:
    """One model on one chip. Loading does all the compiling, and any thread may then call it.

    A batch is a list of (new tokens, cached tokens), one pair for each request. `others` are the batches of the other
    data-parallel ranks that share the experts; a rank that is not given is taken to run a batch like this one.
    """

    def __init__(
        self,
        config: GivenConfig,
        hardware: PathOrName | None = None,
        tp: int = 1,
        ep: int = 1,
        dtype: str | None = None,
        *,
        kv_dtype: str | None = None,
        speculative_tokens: int = 0,
        draft: str | None = None,
        engine: str | None = None,
        capture_sizes: Iterable[int] | None = None,
        approximate: bool = False,
        home: PathOrName | None = None,
        strict: bool = False,
    ) -> None:
        """`config` is a Hugging Face config.json, its folder or its contents. Without an `engine`, times are the
        device's alone. With `strict`, loading raises if an operator would be transferred or analytical."""
        self._settings, self._home, self._strict = read_config(config), Home.find(home), strict
        catalogue = Catalogue(self._home)
        profile = catalogue.hardware(hardware)
        self._given = hardware or profile.name
        self._options: dict[str, Any] = {
            **{
                "tp": tp,
                "ep": ep,
                "dtype": dtype,
                "kv_dtype": kv_dtype,
                "engine": engine,
                "draft": draft,
            },
            **{"speculative_tokens": speculative_tokens, "approximate": approximate},
        }
        on = Deployment.of(
            self._settings,
            profile,
            DeploymentOptions.from_keywords({**self._options, "capture_sizes": capture_sizes}),
        )
        if on.model.assumptions:
            warnings.warn(
                f"steps are approximate: {'; '.join(on.model.assumptions)}",
                UnmeasuredWarning,
                stacklevel=2,
            )
        self._load(on, catalogue)
        self._correction = Correction()

    @property
    def hardware(self) -> str:
        return self._pricing.deployment.hardware.name

    @property
    def dtype(self) -> str:
        return self._pricing.deployment.precision.name

    @property
    def speculative_tokens(self) -> int:
        return self._pricing.deployment.speculative_tokens

    @property
    def replicas(self) -> int:
        """The data-parallel ranks that share its experts, this one included."""
        return self._pricing.deployment.replicas

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What `approximate=True` had to assume."""
        return self._pricing.deployment.model.assumptions

    @property
    def observations(self) -> int:
        return self._correction.observations

    def predict(
        self, batch: Batch, *, quantile: float | None = None, others: Iterable[Batch] | None = None
    ) -> float:
        """Microseconds. An empty batch takes none, unless it waits for `others`."""
        # Each is read once: that keeps its memory alive while another thread reloads or observes.
        pricing, correction = self._pricing, self._correction
        decode_margin, prompt_margin = self._margins(correction, quantile)
        priced = pricing.price(correction, batch, others)
        return (
            priced[0] * (prompt_margin if priced[_PROMPT_TOKENS] else decode_margin)
            if priced
            else 0.0
        )

    def max_tokens_within(
        self,
        budget_us: float,
        running: Batch = (),
        *,
        limit: int,
        cached: int = 0,
        align: int = 1,
        quantile: float | None = None,
        others: Iterable[Batch] | None = None,
    ) -> int:
        """The most new tokens, for one more request with `cached` done and `limit` to go, whose step beside
        `running` takes at most `budget_us`. It is a multiple of `align`, or `limit` itself; 0 if nothing fits."""
        pricing, correction = self._pricing, self._correction
        margins, ranks = self._margins(correction, quantile), pricing.ranks(others)
        if not (isinstance(budget_us, Real) and budget_us == budget_us):
            raise UsageError(f"budget_us is {budget_us!r:.60}; it must be a number of microseconds")
        cached, align = _CACHED.encode(cached), _ALIGN.encode(align)
        limit, room = _LIMIT.encode(limit), LARGEST_SIZE - cached
        packed = packed_batch(running)
        address, length = packed.buffer_info()
        chunk = pricing.kernels.largest_chunk(
            *(
                pricing.address,
                correction.address,
                ranks.address,
                address,
                length // 2,
                room_for(length),
                *margins,
            ),
            *(
                float(budget_us),
                limit if limit <= room else room // align * align,
                float(cached),
                align,
            ),
        )
        if chunk < 0:
            raise refusal(packed)
        return chunk

    def observe(
        self, batch: Batch, measured_us: float, *, others: Iterable[Batch] | None = None
    ) -> None:
        """Learn from one measured step. Of two calls at the same moment, one may go unlearned."""
        if not (isinstance(measured_us, Real) and 0 < float(measured_us) < math.inf):
            raise UsageError(
                f"measured_us is {measured_us!r:.60}; it must be a positive number of microseconds"
            )
        pricing, correction = self._pricing, self._correction
        if not (priced := pricing.price(correction, batch, others)):
            return
        step = Step(*priced[1:])
        device_us = step.other_us + step.attention_us
        # What has been learned counts only so far, or a slow start would shut out every normal step.
        if float(measured_us) * _IMPOSSIBLY_FAST < min(priced[0], 10 * device_us):
            message = "steps are over 100 times faster than predicted, and are ignored. Is measured_us in microseconds?"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        self._correction = correction.after(step, float(measured_us), pricing.decode_us)

    def breakdown(self, batch: Batch, *, others: Iterable[Batch] | None = None) -> list[StepPart]:
        """The parts that `predict` sums, in the order they run. The engine's and what `observe` learned come last."""
        pricing, requests = self._pricing, checked_batch(batch)
        theirs = [
            checked_batch(each) for each in checked_others(others, pricing.deployment.replicas)
        ]
        if not (priced := pricing.price(self._correction, requests, theirs)):
            return []
        step_us, step = priced[0], Step(*priced[1:])
        parts = [part for part, _ in device_parts(pricing, requests, theirs)]
        waiting_us = step.floor_us - step.other_us - step.attention_us
        for name, time_us in (("waiting for launches", waiting_us), ("host", step.host_us)):
            parts += [StepPart(name, "", 1, time_us, 0.0, "engine", ())] if time_us > 0 else []
        if self.observations:
            learned_us = step_us - sum(part.time_us for part in parts)
            parts.append(StepPart("correction", "", 1, learned_us, 0.0, "observed", ()))
        return [replace(part, share=part.time_us / step_us) for part in parts]

    def memory(
        self, *, memory_share: float = MEMORY_SHARE, reserve_bytes: int = RESERVE_BYTES
    ) -> Memory:
        """One device's weights and KV cache, when the engine takes `memory_share` of it and keeps a reserve."""
        share = arguments.positive("memory_share", memory_share, most=1)
        return memory_of(
            self._pricing.deployment,
            share,
            arguments.whole("reserve_bytes", reserve_bytes, least=0),
        )

    def save_correction(self, path: PathOrName) -> None:
        write_correction(arguments.path("path", path), self._correction, self._pricing.deployment)

    def load_correction(self, path: PathOrName) -> None:
        """Go on from a correction that was saved for the same model, chip, split and dtype."""
        self._correction = read_correction(arguments.path("path", path), self._pricing.deployment)

    def reload(self) -> None:
        """Take up retrained models, and keep the correction. If this fails, the loaded ones stay."""
        catalogue = Catalogue(self._home)
        self._load(
            replace(self._pricing.deployment, hardware=catalogue.hardware(self._given)), catalogue
        )

    def __copy__(self) -> "StepModel":
        """Shares the tables, and learns apart."""
        twin = object.__new__(StepModel)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the models afresh: addresses mean nothing in another process."""
        sizes = self._pricing.deployment.engine.capture_sizes
        make = partial(
            StepModel,
            **self._options,
            capture_sizes=sizes,
            home=self._home.root,
            strict=self._strict,
        )
        return make, (self._settings, self._given), {"_correction": self._correction}

    def __repr__(self) -> str:
        on = self._pricing.deployment
        return f"<StepModel of {on.model.layers} layers on {self.hardware}, tp={on.tp}, ep={on.ep}, {self.dtype}>"

    def _margins(self, correction: Correction, quantile: float | None) -> tuple[float, float]:
        return (
            (1.0, 1.0)
            if quantile is None
            else correction.margins(checked_quantile(quantile), self._prior_scale)
        )

    def _load(self, on: Deployment, catalogue: Catalogue) -> None:
        on = replace(on, kernels=measured_kernels(on, catalogue))
        pricing, decodes = Pricing(on, catalogue), [(on.decode_tokens, 1000)] * 8
        parts = [
            each
            for batch in (decodes, [*decodes, (1024, 128)])
            for each in device_parts(pricing, batch)
        ]
        for part, _ in parts:
            notice_unmeasured(part.op, on.hardware.name, SOURCES.index(part.source), self._strict)
        high = sum(part.time_us * high for part, high in parts) / sum(
            part.time_us for part, _ in parts
        )
        self._pricing, self._prior_scale = pricing, intervals.prior_scale(on, high)
