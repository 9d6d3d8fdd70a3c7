"""The time of a whole step, the largest chunk that fits a budget, and learning from real steps."""

import math
import warnings
from array import array
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UnmeasuredWarning, UsageError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.llm.config import GivenConfig, ModelConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.limits import NO_LIMITS, ServerLimits
from opperf_ml.llm.memory import Memory, memory_of
from opperf_ml.llm.options import OPTION_NAMES, DeploymentOptions, spells_out_options
from opperf_ml.llm.typical_shapes import Requests
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import checked_quantile
from opperf_ml.step.batch import Batch, checked_batch, checked_others
from opperf_ml.step.breakdown import (
    DevicePart,
    StepPart,
    correction_part,
    device_parts,
    engine_parts,
)
from opperf_ml.step.correction.file import read_correction, write_correction
from opperf_ml.step.correction.kalman import NO_MARGINS, Correction, Margins
from opperf_ml.step.correction.prior import prior_scale
from opperf_ml.step.operator_times import measured_kernels
from opperf_ml.step.pricer import StepPricer
from opperf_ml.step.stage_shares import StageShares

_LIMIT = Size("limit", least=0, most=2**63)
_CACHED = Size("cached", least=0)
_ALIGN = Size("align")
_IMPOSSIBLE_SPEED_UP = 100
_MOST_CREDITED_SLOWDOWN = 10


class StepModel:
    """The time of one model's steps on one chip.

    A step is one forward pass over a batch. A batch is a list with a pair for each request: its new
    tokens, and the tokens that it already has in the KV cache. Loading does all the compiling, and
    any thread may then call the model.

    Example:
        >>> step = StepModel("examples/small-model", "ascend-910b2", tp=2, engine="vllm")
        >>> decodes = [(1, 1535)] * 32
        >>> step.predict(decodes) < step.predict([*decodes, (512, 0)])
        True
        >>> step.max_tokens_within(1_000_000, decodes, limit=3000)
        3000
    """

    @spells_out_options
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
        **options: Any,
    ) -> None:
        """Load the operators' models, and tabulate the deployment's steps.

        Args:
            config: A Hugging Face `config.json`, its folder, or a dict of its contents.
            hardware: A chip's name, or the path of a profile. The default is `Predictor`'s.
            tp: The devices in tensor parallel.
            ep: The devices that share out the experts. Above `tp`, it spans `ep / tp`
                data-parallel ranks.
            dtype: The weights' type. The default is the checkpoint's.
            home: The folder of your measurements and models.
            strict: Raise `UnmeasuredError` if an operator is transferred or analytical.
            **options: The other fields of `DeploymentOptions`.

        Raises:
            ConfigError: The config cannot be read, or describes work that is not covered.
            UsageError: The model cannot be run with these options.
        """
        arguments.known_keywords(options, OPTION_NAMES, StepModel)
        given = DeploymentOptions.from_keywords({"tp": tp, "ep": ep, "dtype": dtype, **options})
        self._start(read_config(config), hardware, home, strict, given)

    @classmethod
    def from_command(
        cls,
        line: str,
        hardware: PathOrName | None = None,
        *,
        config: GivenConfig | None = None,
        home: PathOrName | None = None,
        strict: bool = False,
        **overrides: Any,
    ) -> "StepModel":
        """Make the step model of the server that a `vllm serve` line starts.

        The line is parsed and never run. Its limits are kept as `limits`, and any of its settings
        that matters but is not modelled is named in `assumptions`.

        Args:
            line: The pasted text, of at most 65,536 characters. It may have line breaks, comments,
                `export` lines, and variables that it sets.
            hardware: As in `StepModel`.
            config: The model's config, where the model that the line names is not at hand.
            home: As in `StepModel`.
            strict: As in `StepModel`.
            **overrides: Keywords of `StepModel`, such as `tp=8`, that replace what the line says.

        Returns:
            The step model, with the engine "vllm".

        Raises:
            UsageError: The text is not one launch line of vLLM's, or a value cannot be read.
            ConfigError: The model's config cannot be found or read.

        Example:
            >>> line = "vllm serve examples/small-model -tp 2 --max-num-seqs 64 --enforce-eager"
            >>> step = StepModel.from_command(line, hardware="ascend-910b3")
            >>> step.tp, step.graph_mode, step.limits.max_requests
            (2, 'none', 64)
        """
        arguments.known_keywords(overrides, OPTION_NAMES, cls.from_command)
        server = read_server(line, config, **overrides)
        options = server.options(Catalogue(Home.find(home)).hardware(hardware))
        step = object.__new__(cls)
        step._start(server.config, hardware, home, strict, options, server.limits, server.notes)
        return step

    def _start(
        self,
        config: ModelConfig,
        hardware: PathOrName | None,
        home: PathOrName | None,
        strict: bool,
        options: DeploymentOptions,
        limits: ServerLimits = NO_LIMITS,
        launch_notes: tuple[str, ...] = (),
    ) -> None:
        self._config = config
        self._home = Home.find(home)
        self._strict = strict
        catalogue = Catalogue(self._home)
        profile = catalogue.hardware(hardware)
        self._given_hardware = hardware or profile.name
        deployment = Deployment.of(config, profile, options, limits, launch_notes)
        if guesses := deployment.model.assumptions:
            message = f"steps are approximate: {'; '.join(guesses)}"
            warnings.warn(message, UnmeasuredWarning, stacklevel=3)
        self._load(deployment, catalogue)
        self._correction = Correction()

    @property
    def hardware(self) -> str:
        """The chip's name."""
        return self._deployment.hardware.name

    @property
    def dtype(self) -> str:
        """The type of most of the weights."""
        return self._deployment.precision.name

    @property
    def tp(self) -> int:
        """The devices in tensor parallel."""
        return self._deployment.tp

    @property
    def dp(self) -> int:
        """The data-parallel ranks. A batch is one rank's."""
        return self._deployment.dp

    @property
    def ep(self) -> int:
        """The devices that share out the experts."""
        return self._deployment.ep

    @property
    def pp(self) -> int:
        """The pipeline's stages."""
        return self._deployment.pp

    @property
    def dcp(self) -> int:
        """The devices, among the tp, that share out each request's cache."""
        return self._deployment.dcp

    @property
    def pcp(self) -> int:
        """The groups of tp devices that share out each prompt."""
        return self._deployment.pcp

    @property
    def devices(self) -> int:
        """All of the server's devices: tp x pcp x pp x dp."""
        return self._deployment.devices

    @property
    def engine(self) -> str | None:
        """The engine's name, or None for the device's time alone."""
        return self._deployment.backend.engine

    @property
    def graph_mode(self) -> str:
        """Which steps replay captured graphs. It is "none" where no graph is captured."""
        return self._deployment.graph_mode

    @property
    def limits(self) -> ServerLimits:
        """The limits in its launch line. Any that was not given is None."""
        return self._deployment.limits

    @property
    def speculative_tokens(self) -> int:
        """The draft tokens that each decode verifies."""
        return self._deployment.speculative_tokens

    @property
    def replicas(self) -> int:
        """The data-parallel ranks that share its experts, this one included."""
        return self._deployment.replicas

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What had to be assumed of the model or of the engine, in words."""
        return self._deployment.assumptions

    @property
    def observations(self) -> int:
        """How many measured steps it has learned from."""
        return self._correction.observations

    def predict(
        self,
        batch: Batch,
        *,
        quantile: float | None = None,
        others: Iterable[Batch] | None = None,
    ) -> float:
        """Predict the time of one step. In a pipeline, that is its time through all the stages.

        Args:
            batch: Each request's new and cached tokens.
            quantile: Give the time that this share of such steps stays under, such as 0.9.
            others: The batches of the other data-parallel ranks that share the experts. A rank
                that is not given is taken to run a batch like this one.

        Returns:
            Microseconds. An empty batch takes none, unless it waits for `others`.
        """
        # Reading it once keeps its memory alive while another thread observes.
        correction = self._correction
        return self._pricer.time_us(correction, self._margins(correction, quantile), batch, others)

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
        """Find the largest chunk of one more request that keeps a step within a budget.

        Args:
            budget_us: The most that the step may take.
            running: The rest of the batch.
            limit: The tokens that the request has still to compute.
            cached: The tokens that it has in the cache.
            align: The chunk is a multiple of this, unless it is `limit` itself.
            quantile: Keep this share of such steps within the budget.
            others: As in `predict`.

        Returns:
            The chunk's tokens, or 0 if nothing fits.
        """
        correction = self._correction
        margins = self._margins(correction, quantile)
        # Asking about `Real` is slow, so the usual types come first.
        if not isinstance(budget_us, (float, int, Real)) or math.isnan(budget_us):
            raise UsageError(f"budget_us is {budget_us!r:.60}; it must be a number of microseconds")
        cached = _checked_size(_CACHED, cached)
        align = _checked_size(_ALIGN, align)
        limit = _checked_size(_LIMIT, limit)
        room = LARGEST_SIZE - cached
        if limit > room:
            limit = room // align * align
        return self._pricer.largest_chunk(
            correction,
            margins,
            running,
            others,
            budget_us=float(budget_us),
            limit=limit,
            cached=cached,
            align=align,
        )

    def observe(
        self, batch: Batch, measured_us: float, *, others: Iterable[Batch] | None = None
    ) -> None:
        """Learn from one measured step. Of two calls at the same moment, one may go unlearned.

        Args:
            batch: The step's batch.
            measured_us: The time that it took.
            others: As in `predict`.
        """
        if not (isinstance(measured_us, Real) and 0 < float(measured_us) < math.inf):
            raise UsageError(
                f"measured_us is {measured_us!r:.60}; it must be a positive number of microseconds"
            )
        pricer = self._pricer
        correction = self._correction
        priced = pricer.time_and_parts(correction, batch, others)
        if not priced:
            return
        predicted_us, times = priced
        # What has been learned counts only so far, or a slow start would shut out normal steps.
        expected_us = min(predicted_us, _MOST_CREDITED_SLOWDOWN * times.device_us)
        if float(measured_us) * _IMPOSSIBLE_SPEED_UP < expected_us:
            warnings.warn(
                f"steps are over {_IMPOSSIBLE_SPEED_UP} times faster than predicted, and are"
                " ignored. Is measured_us in microseconds?",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        self._correction = correction.after(times, float(measured_us), pricer.one_token_us)

    def breakdown(self, batch: Batch, *, others: Iterable[Batch] | None = None) -> list[StepPart]:
        """List the parts whose times add up to the step's.

        Args:
            batch: Each request's new and cached tokens.
            others: As in `predict`.

        Returns:
            The operators in the order they run, then the engine's parts, then what was learned.
        """
        pricer = self._pricer
        correction = self._correction
        ours = checked_batch(batch)
        theirs = [checked_batch(other) for other in checked_others(others, self.replicas)]
        priced = pricer.time_and_parts(correction, ours, theirs)
        if not priced:
            return []
        step_us, times = priced
        parts = [device_part.part for device_part in device_parts(pricer, ours, theirs)]
        parts += engine_parts(pricer, times)
        if correction.has_learned:
            parts.append(correction_part(step_us - sum(part.time_us for part in parts)))
        return [replace(part, share=part.time_us / step_us) for part in parts]

    def memory(
        self,
        *,
        memory_share: float | None = None,
        reserve_bytes: int | None = None,
        max_batch_tokens: int | None = None,
        max_requests: int | None = None,
    ) -> Memory:
        """Work out what the fullest device holds, as vLLM does when it starts.

        A limit that is not given is the launch line's, or else the engine's default.

        Args:
            memory_share: The share of the visible memory that the engine takes; 0.9 by default.
            reserve_bytes: Your own figure for all but the weights and the cache. The share is then
                taken of the chip's rated memory.
            max_batch_tokens: The most new tokens in a step, which sizes the activations.
            max_requests: The most requests that run at once, which sizes the sampling.

        Returns:
            The weights, the room that is left for the KV cache, and where the rest goes.
        """
        return memory_of(
            self._deployment,
            memory_share=memory_share,
            reserve_bytes=reserve_bytes,
            max_batch_tokens=max_batch_tokens,
            max_requests=max_requests,
        )

    def save_correction(self, path: PathOrName) -> None:
        """Save what `observe` has learned, and what `workflows.fit_runs` has fitted.

        Args:
            path: The JSON file to write.
        """
        write_correction(arguments.path("path", path), self._correction, self._deployment)

    def load_correction(self, path: PathOrName) -> None:
        """Go on from a saved correction.

        Args:
            path: A file that `save_correction` wrote.

        Raises:
            BundleError: It is damaged, or is for another model, chip, split, type or engine.
        """
        self._correction = read_correction(arguments.path("path", path), self._deployment)

    def reload(self) -> None:
        """Take up retrained models, and keep the correction. If this fails, the old ones stay."""
        catalogue = Catalogue(self._home)
        hardware = catalogue.hardware(self._given_hardware)
        self._load(replace(self._deployment, hardware=hardware), catalogue)

    def __copy__(self) -> "StepModel":
        """A copy shares the tables, and learns apart."""
        twin = object.__new__(StepModel)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy loads the models afresh, as addresses mean nothing in another process."""
        deployment = self._deployment
        place = (self._config, self._given_hardware, self._home.root, self._strict)
        launch = (deployment.options, deployment.limits, deployment.launch_notes)
        return _started, (*place, *launch), {"_correction": self._correction}

    def __repr__(self) -> str:
        deployment = self._deployment
        return (
            f"<StepModel of {len(deployment.model.layers)} layers on {self.hardware},"
            f" tp={deployment.tp}, ep={deployment.ep}, {self.dtype}>"
        )

    @property
    def _deployment(self) -> Deployment:
        return self._pricer.deployment

    def _predict_packed(self, packed: "array[int]") -> float:
        """Packing is most of `predict`'s time, so a caller with many like batches packs once."""
        return self._pricer.packed_time_us(self._correction, packed)

    def _stage_shares(self, batch: Requests) -> tuple[float, ...]:
        """Each pipeline stage's share of the step's time, for a batch that is not empty."""
        return self._shares_of_stages(batch)

    def _margins(self, correction: Correction, quantile: float | None) -> Margins:
        if quantile is None:
            return NO_MARGINS
        return correction.margins(checked_quantile(quantile), self._prior_scale)

    def _load(self, deployment: Deployment, catalogue: Catalogue) -> None:
        deployment = replace(deployment, measured_kernels=measured_kernels(deployment, catalogue))
        pricer = StepPricer(deployment, catalogue)
        parts = _typical_parts(pricer)
        for device_part in parts:
            part = device_part.part
            pricer.operator_times.notice_unmeasured(part.op, part.shapes, self._strict)
        self._prior_scale = prior_scale(deployment, _high_over_predicted(parts))
        self._shares_of_stages = StageShares(pricer)
        self._pricer = pricer


def _started(*settings: Any) -> StepModel:
    """A step model from the arguments of its `_start`."""
    step = object.__new__(StepModel)
    step._start(*settings)
    return step


def _checked_size(field: Size, value: int) -> int:
    """The field's own check takes ten times as long, since it reads every way to write a size."""
    is_plain = value.__class__ is int and field.least <= value <= field.most
    return value if is_plain else field.encode(value)


def _typical_parts(pricer: StepPricer) -> list[DevicePart]:
    """The operators of a small decode, and of that decode beside a prompt."""
    decodes = [(pricer.deployment.decode_tokens, 1000)] * 8
    return device_parts(pricer, decodes) + device_parts(pricer, [*decodes, (1024, 128)])


def _high_over_predicted(parts: list[DevicePart]) -> float:
    predicted_us = sum(device_part.part.time_us for device_part in parts)
    high_us = sum(
        device_part.part.time_us * device_part.high_over_predicted for device_part in parts
    )
    return high_us / predicted_us
