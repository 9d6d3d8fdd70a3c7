"""What a correction was learned for, and how a deployment differs from that."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from opperf_ml.core.errors import BundleError
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.options import DeploymentOptions

Identity = dict[str, Any]

# A correction holds as it is for a deployment that differs only in these.
_FREE_OPTIONS = ("draft", "capture_sizes", "graph_mode", "approximate", "pp_layers")
_STATED_IN_EVERY_FORMAT = ("hardware", "layers", "hidden", "heads", "experts", "dtype", "tp", "ep")
_UNSTATED_IN_FORMAT_1 = ("engine", "kv_dtype", "speculative_tokens")  # Such a file suits any.


def identity_of(deployment: Deployment) -> Identity:
    model = deployment.model
    options = {name: getattr(deployment.options, name) for name in _option_defaults()}
    return {
        "hardware": deployment.hardware.name,
        **options,
        "dp": deployment.replicas,  # Ranks that share no experts do not change a step.
        "dtype": deployment.precision.name,
        "kv_dtype": deployment.precision.cache,
        "engine": deployment.backend.engine,
        "layers": len(model.layers),
        "hidden": model.hidden,
        "heads": model.heads,
        "experts": model.experts.count if model.experts else 0,
    }


def stored_identity(stored: Any) -> Identity:
    """A file's identity. One that is older than an option was learned with its default."""
    stated = {name: stored[name] for name in _STATED_IN_EVERY_FORMAT}
    defaults = _option_defaults()
    for name in _UNSTATED_IN_FORMAT_1:
        del defaults[name]
    defaults["dp"] = max(stated["ep"] // max(stated["tp"], 1), 1)
    return defaults | stored


def differences(learned_for: Identity, deployment: Deployment) -> dict[str, tuple[Any, Any]]:
    """For each thing that differs, its value in the correction and in the deployment."""
    return {
        name: (learned_for[name], value)
        for name, value in identity_of(deployment).items()
        if learned_for.get(name, value) != value
    }


def refuse_any(source: str, changes: Mapping[str, tuple[Any, Any]], remedy: str = "") -> None:
    if not changes:
        return
    name, (learned, value) = next(iter(changes.items()))
    reason = f"{source} was learned with {name} {learned!r:.40}, and this step model has {value!r}"
    raise BundleError(f"{reason}; {remedy}" if remedy else reason)


def _option_defaults() -> dict[str, Any]:
    options = fields(DeploymentOptions)
    return {option.name: option.default for option in options if option.name not in _FREE_OPTIONS}
