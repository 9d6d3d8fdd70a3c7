"""The options of a deployment. Each is a keyword of `StepModel` and a flag of the command."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from opperf_ml.core import arguments
from opperf_ml.core.errors import ShapeError, UsageError
from opperf_ml.core.fields import Size
from opperf_ml.llm.graphs import GRAPH_MODES

DRAFTS = ("mtp", "eagle3", "none")
MOST_RANKS = 4096
MOST_CAPTURED_TOKENS = 4096
_MOST_SPECULATIVE_TOKENS = 64

Check = Callable[[str, Any], Any]  # From an option's name and value to the value's plain form.
Function = TypeVar("Function", bound=Callable[..., Any])


def _ranks(name: str, value: Any) -> int:
    try:
        return Size(name, most=MOST_RANKS).encode(value)
    except ShapeError as error:
        raise UsageError(str(error)) from None


def _token_counts(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise UsageError(f"`{name}=` is {value!r:.60}; it must be a list of token counts")
    counts = {arguments.whole(name, count, most=MOST_CAPTURED_TOKENS) for count in value}
    return tuple(sorted(counts))


def _layer_counts(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise UsageError(f"`{name}=` is {value!r:.60}; it must be a list of layer counts")
    return tuple(arguments.whole(name, count) for count in value)


def _text(name: str, value: Any) -> str:
    return str(value)


def _truth(name: str, value: Any) -> bool:
    return bool(value)


def _option(default: Any, check: Check, meaning: str, *, of_engine: bool = False) -> Any:
    """`of_engine` marks an option that changes how or where operators run, but not which."""
    metadata = {"check": check, "meaning": meaning, "of_engine": of_engine}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class DeploymentOptions:
    """How a model is split, in which types it runs, and under which engine.

    A new field here becomes a keyword of `StepModel` and of the workflows, a flag of the commands,
    and a part of what a saved correction was learned for. Its default must be what deployments did
    before it existed.
    """

    tp: int = _option(1, _ranks, "devices in tensor parallel (default: 1)")
    ep: int = _option(1, _ranks, "devices that share out the experts (default: 1)")
    dtype: str | None = _option(None, _text, "the weights' type (default: the checkpoint's)")
    kv_dtype: str | None = _option(
        None, _text, "the KV cache's type: int8 or fp8 (default: the checkpoint's)"
    )
    speculative_tokens: int = _option(
        0,
        partial(arguments.whole, least=0, most=_MOST_SPECULATIVE_TOKENS),
        "draft tokens verified in each decode (default: 0)",
    )
    draft: str | None = _option(
        None,
        partial(arguments.one_of, options=DRAFTS),
        "what drafts them: mtp, eagle3 or none (default: mtp where the model has it, else eagle3)",
    )
    engine: str | None = _option(
        None,
        _text,
        "the engine, such as vllm, sglang or trtllm, whose host time and graphs are added",
        of_engine=True,
    )
    capture_sizes: tuple[int, ...] | None = _option(
        None,
        _token_counts,
        "the token counts that have a captured graph (default: the engine's)",
        of_engine=True,
    )
    approximate: bool = _option(
        False, _truth, "price an architecture that is not covered as the nearest one"
    )
    dp: int | None = _option(None, _ranks, "data-parallel ranks (default: ep / tp, or else 1)")
    pp: int = _option(1, _ranks, "pipeline stages (default: 1)", of_engine=True)
    pp_layers: tuple[int, ...] | None = _option(
        None, _layer_counts, "each stage's layers (default: as vLLM cuts them)", of_engine=True
    )
    dcp: int = _option(
        1, _ranks, "devices among the tp that share out each request's cache (default: 1)"
    )
    pcp: int = _option(
        1, _ranks, "groups of tp devices that share out each prompt and its cache (default: 1)"
    )
    graph_mode: str | None = _option(
        None,
        partial(arguments.one_of, options=tuple(GRAPH_MODES)),
        f"which steps replay graphs: {', '.join(GRAPH_MODES)} (default: the engine's)",
        of_engine=True,
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_unset = value is None and option.default is None
            if not is_unset:
                object.__setattr__(self, option.name, option.metadata["check"](option.name, value))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "DeploymentOptions":
        """From a caller's keywords, of which any that is None takes its default."""
        arguments.known_keywords(keywords, OPTION_NAMES)
        return cls(**{name: value for name, value in keywords.items() if value is not None})


OPTION_NAMES = tuple(option.name for option in fields(DeploymentOptions))
# Those that say how the model lies over devices.
SPLIT_OPTION_NAMES = ("tp", "ep", "dp", "pp", "pp_layers", "dcp", "pcp")
# Those that decide which operators run, and so what there is to measure.
OPERATOR_OPTION_NAMES = tuple(
    option.name for option in fields(DeploymentOptions) if not option.metadata["of_engine"]
)


def spells_out_options(function: Function) -> Function:
    """Make `help` show each option by name, in place of the `**options` that collects them."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    collected = [
        option for option in fields(DeploymentOptions) if option.name not in signature.parameters
    ]
    keywords = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=option.type,
        )
        for option in collected
    ]
    vars(function)["__signature__"] = signature.replace(parameters=named + keywords)

    def documented(line: re.Match[str]) -> str:
        indent = line[1]
        return "\n".join(
            f"{indent}{option.name}: {option.metadata['meaning']}." for option in collected
        )

    function.__doc__ = re.sub(r"( +)\*\*options: .*", documented, function.__doc__ or "")
    return function
