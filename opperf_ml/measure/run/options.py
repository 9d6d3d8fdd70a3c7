"""The measuring keywords of `sample` and `train`, checked and in their plain form."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import DTYPE
from opperf_ml.data.tables.sheet import Table
from opperf_ml.hardware import Hardware
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.options import OPERATOR_OPTION_NAMES, DeploymentOptions
from opperf_ml.measure.kernel_file import KernelFile
from opperf_ml.measure.run.device_names import device_names
from opperf_ml.ops import Family
from opperf_ml.sampler import STRATEGIES

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 300
OPEN_ENDED_BUDGET = 5000  # Where time or a target error is what ends the run.
DEFAULT_TIMEOUT_S = 120.0
TIMERS = ("graph", "eager", "profiler")
CACHE_MODES = ("cold", "warm")

_LONGEST_TIMEOUT_S = 86_400
_ENGINE = "vllm"  # A model's shapes are those that it runs under this engine.

# The options of a deployment that go with `model=`, and their defaults. Two more are fields of
# their own: `tp`, which may be several degrees here, and `dtype`, which needs no model.
_MODEL_OPTION_DEFAULTS = {
    name: getattr(DeploymentOptions(), name)
    for name in OPERATOR_OPTION_NAMES
    if name not in ("tp", "dtype")
}


@dataclass(frozen=True)
class MeasuringOptions:
    """What a user asks of a run. The docstring of `workflows.sample` explains each keyword.

    The last three fields are not measuring keywords themselves.

    Attributes:
        model_options: The other options of the model's deployment that were given, such as `ep`.
            `DeploymentOptions` checks them.
        seed: The seed for the choice of shapes.
        holdout: Whether to measure held-out sweeps too, on which a model can be scored.
    """

    device: str | None = None
    devices: str | None = None
    ray: str | None = None
    budget: int | None = None
    minutes: float | None = None
    target_error: float | None = None
    strategy: str | None = None
    kernel: KernelFile | None = None
    dtype: str | None = None
    timer: str | None = None
    cache: str | None = None
    model: GivenConfig | None = None
    tp: tuple[int, ...] = (1,)
    shapes: Table | None = None
    max_latency_ms: float | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    retry_failed: bool = False

    model_options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    holdout: bool = False

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], seed: int = 0, holdout: bool = False
    ) -> "MeasuringOptions":
        """Check a caller's measuring keywords, each on its own and then together."""
        asked = _with_command_read(given_keywords(keywords))
        field_values = {}
        model_options = {}
        for name, value in asked.items():
            if name in _MODEL_OPTION_DEFAULTS:
                model_options[name] = value
            elif name in _CHECKS:
                field_values[name] = _CHECKS[name](name, value)
            else:
                field_values[name] = value
        options = cls(
            **field_values,
            model_options=model_options,
            seed=arguments.whole("seed", seed, 0, arguments.LARGEST_SEED),
            holdout=holdout,
        )
        options._check_combination(set(asked))
        return options

    def as_keywords(self) -> dict[str, Any]:
        """The measuring keywords that give these options again."""
        defaults = MeasuringOptions()
        changed = {
            name: getattr(self, name)
            for name in _FIELD_KEYWORDS
            if getattr(self, name) != getattr(defaults, name)
        }
        return {**changed, **self.model_options}

    @property
    def lists_shapes(self) -> bool:
        """Whether the user listed the shapes to measure."""
        return self.shapes is not None

    @property
    def is_open_ended(self) -> bool:
        """Whether time or a target error may end the run before a count of shapes does."""
        return bool(self.minutes or self.target_error)

    def sampling_strategy(self, family: Family) -> str:
        """The user's strategy, or else the one that suits the op and the way in which the run ends.

        `adaptive` is no better than `spread` shape for shape, but it weighs what a shape costs and
        can tell when to stop.
        """
        if family.tunable:
            return self.strategy or "contenders"
        return self.strategy or ("adaptive" if self.is_open_ended else "spread")

    @property
    def step_options(self) -> dict[str, Any]:
        """The options of the model's deployment, apart from `tp`, as keywords of `StepModel`."""
        return {
            "dtype": self.dtype,
            **_MODEL_OPTION_DEFAULTS,
            **self.model_options,
            "engine": _ENGINE,
        }

    def deployments(self, hardware: Hardware) -> list[Deployment]:
        """The model's deployment at each degree of `tp`. Without a model there is none."""
        if self.model is None:
            return []
        config = read_config(self.model)
        return [
            Deployment.of(config, hardware, DeploymentOptions(tp=tp, **self.step_options))
            for tp in self.tp
        ]

    def device_names(self) -> list[str]:
        """The devices that the user named. An empty list stands for the default device."""
        text = self.device if self.devices is None else self.devices
        return [] if text is None else device_names(text)

    def _check_combination(self, asked_names: set[str]) -> None:
        needing_model = asked_names & {"tp", *self.model_options}
        if needing_model and "model" not in asked_names:
            raise UsageError(f"`{min(needing_model)}=` goes with `model=`")
        if self.lists_shapes and asked_names & {"model", "retry_failed", "dtype"}:
            raise UsageError(
                "`shapes=` gives whole shapes, so it goes with none of `model=`, `retry_failed=`"
                " and `dtype=`"
            )
        if self.devices is not None and (self.device is not None or self.ray):
            raise UsageError("`devices=` goes with neither `device=` nor `ray=`")
        if self.ray and ":" in (self.device or ""):
            raise UsageError(
                "with `ray=`, `device=` names only a kind (npu, cuda or cpu): Ray hands out the"
                " devices"
            )


_FIELD_KEYWORDS = tuple(
    option.name
    for option in dataclasses.fields(MeasuringOptions)
    if option.name not in ("model_options", "seed", "holdout")
)
KEYWORDS = (*_FIELD_KEYWORDS, *_MODEL_OPTION_DEFAULTS, "command")


def given_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The measuring keywords that ask for something. A misspelt one is refused."""
    arguments.known_keywords(keywords, KEYWORDS)
    return {name: value for name, value in keywords.items() if _asks_for_something(name, value)}


def _with_command_read(asked: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, with the model and the options of any launch line in place of the line."""
    keywords = dict(asked)
    if "command" not in keywords:
        return keywords
    overrides = {name: keywords[name] for name in OPERATOR_OPTION_NAMES if name in keywords}
    if "tp" in overrides:
        overrides["tp"] = max(_CHECKS["tp"]("tp", overrides["tp"]))
    server = read_server(keywords.pop("command"), keywords.get("model"), **overrides)
    for note in server.notes:
        log.warning("warning: %s", note)
    options = {
        name: value for name, value in server.keywords.items() if name in OPERATOR_OPTION_NAMES
    }
    return options | keywords | {"model": server.config}


def _asks_for_something(name: str, value: Any) -> bool:
    """None never does, and False only where it turns off an option that is on by default."""
    if value is False:
        return _MODEL_OPTION_DEFAULTS.get(name) is True
    return value is not None


def _text(name: str, value: Any) -> str:
    return str(value)


def _device_list(name: str, value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _dtype(name: str, value: Any) -> str:
    return str(DTYPE.canonical(value))


def _degrees(name: str, value: Any) -> tuple[int, ...]:
    """One degree of parallelism or several, which may come as text such as "1,2,4"."""
    if isinstance(value, str) and re.fullmatch(r"[\d, ]{1,200}", value, re.ASCII):
        value = [int(word) for word in value.replace(",", " ").split()]
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    degrees = list(value) if is_list else []
    # A value that holds no list of degrees is checked as one degree, and refused if it is not.
    checked = [arguments.whole(name, degree) for degree in degrees or [value]]
    return tuple(dict.fromkeys(checked))


# Each takes a keyword's name and value, and returns the value in its plain form.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "device": _text,
    "devices": _device_list,
    "ray": _text,
    "budget": arguments.whole,
    "minutes": arguments.positive,
    "target_error": arguments.positive,
    "strategy": partial(arguments.one_of, options=STRATEGIES),
    "kernel": KernelFile.from_text,
    "dtype": _dtype,
    "timer": partial(arguments.one_of, options=TIMERS),
    "cache": partial(arguments.one_of, options=CACHE_MODES),
    "tp": _degrees,
    "max_latency_ms": arguments.positive,
    "timeout_s": partial(arguments.positive, most=_LONGEST_TIMEOUT_S),
}
