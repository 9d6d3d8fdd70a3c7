"""What a user asks of a sampling run."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, nearest_name
from opperf_ml.core.fields import DTYPE
from opperf_ml.data.tables.sheet import Table
from opperf_ml.hardware import Hardware
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.measure.run.fleet import device_names
from opperf_ml.sampler import STRATEGIES

DEFAULT_BUDGET = 300
OPEN_ENDED_BUDGET = 5000  # Where time or a target error is what ends the run.
DEFAULT_TIMEOUT_S = 120.0
TIMERS = ("graph", "eager", "profiler")
CACHE_MODES = ("cold", "warm")

_LONGEST_TIMEOUT_S = 86_400
_OF_THE_MODEL = ("ep", "kv_dtype", "speculative_tokens", "draft", "approximate")


@dataclass(frozen=True)
class Options:
    device: str | None = None
    devices: str | None = None
    ray: str | None = None
    budget: int | None = None
    minutes: float | None = None
    target_error: float | None = None
    strategy: str | None = None
    dtype: str | None = None
    timer: str | None = None
    cache: str | None = None
    model: GivenConfig | None = None
    tp: tuple[int, ...] = (1,)
    ep: int = 1
    kv_dtype: str | None = None
    speculative_tokens: int = 0
    draft: str | None = None
    approximate: bool = False
    shapes: Table | None = None
    max_latency_ms: float | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    retry_failed: bool = False
    seed: int = 0
    holdout: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any], seed: int = 0, holdout: bool = False) -> "Options":
        """From a caller's measuring keywords."""
        checked = {
            name: _CHECKS.get(name, _as_it_is)(name, value)
            for name, value in those_given(given).items()
        }
        options = cls(
            **checked,
            seed=arguments.whole("seed", seed, 0, arguments.LARGEST_SEED),
            holdout=holdout,
        )
        if "model" not in checked and (stray := checked.keys() & {"tp", *_OF_THE_MODEL}):
            raise UsageError(f"`{min(stray)}=` goes with `model=`")
        if options.by_name and checked.keys() & {"model", "retry_failed", "dtype"}:
            raise UsageError(
                "`shapes=` gives whole shapes, so it goes with none of `model=`, `retry_failed=` and `dtype=`"
            )
        if options.devices is not None and (options.device is not None or options.ray):
            raise UsageError("`devices=` goes with neither `device=` nor `ray=`")
        if options.ray and ":" in (options.device or ""):
            raise UsageError(
                "with `ray=`, `device=` names only a kind (npu, cuda or cpu): Ray hands out the devices"
            )
        return options

    @property
    def by_name(self) -> bool:
        """Whether the user listed the shapes to measure."""
        return self.shapes is not None

    @property
    def sampling(self) -> str:
        """`adaptive` is no better shape for shape, but it weighs what a shape costs and can tell when to stop."""
        return self.strategy or ("adaptive" if self.minutes or self.target_error else "spread")

    @property
    def step_options(self) -> dict[str, Any]:
        """`StepModel`'s keywords, but for tp."""
        return {name: getattr(self, name) for name in ("dtype", *_OF_THE_MODEL)} | {
            "engine": "vllm"
        }

    def deployments(self, hardware: Hardware) -> list[Deployment]:
        settings = read_config(self.model) if self.model is not None else None
        return (
            []
            if settings is None
            else [
                Deployment.of(settings, hardware, DeploymentOptions(tp, **self.step_options))
                for tp in self.tp
            ]
        )

    def device_names(self) -> list[str]:
        """Empty for the default device."""
        text = self.device if self.devices is None else self.devices
        return [] if text is None else device_names(text)


KEYWORDS = tuple(
    each.name for each in dataclasses.fields(Options) if each.name not in ("seed", "holdout")
)


def those_given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in keywords.keys() - KEYWORDS:
        raise TypeError(
            f"unexpected keyword argument {name!r}; did you mean {nearest_name(name, KEYWORDS)!r}?"
        )
    return {
        name: value for name, value in keywords.items() if value is not None and value is not False
    }


def _as_it_is(name: str, value: Any) -> Any:
    return value


def _degrees(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and re.fullmatch(r"[\d, ]{1,200}", value, re.ASCII):
        value = [int(word) for word in value.replace(",", " ").split()]
    degrees = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(arguments.whole(name, each) for each in degrees or [value]))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("minutes", "target_error", "max_latency_ms"), arguments.positive),
    **dict.fromkeys(("device", "ray"), lambda _, value: str(value)),
    "devices": lambda _, value: (
        ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    ),
    "budget": arguments.whole,
    "strategy": partial(arguments.one_of, options=STRATEGIES),
    "dtype": lambda _, value: DTYPE.canonical(value),
    "timer": partial(arguments.one_of, options=TIMERS),
    "cache": partial(arguments.one_of, options=CACHE_MODES),
    "tp": _degrees,
    "timeout_s": partial(arguments.positive, most=_LONGEST_TIMEOUT_S),
}
