"""Where a deployment's memory goes. No latency model is loaded, so it is quick."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.llm.config import GivenConfig, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.memory import Memory, memory_of
from opperf_ml.llm.options import OPTION_NAMES, DeploymentOptions
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import required_model


def memory(
    model: GivenConfig | None = None,
    *,
    command: str | None = None,
    hardware: PathOrName | None = None,
    memory_share: float | None = None,
    max_batch_tokens: int | None = None,
    max_requests: int | None = None,
    home: PathOrName | None = None,
    **step_options: Any,
) -> Memory:
    """Work out whether a deployment starts, and what its fullest device holds.

    This is `StepModel.memory` without the wait for a step model. A limit that is not given is the
    launch line's, or else the engine's default.

    Args:
        model: The model's Hugging Face config, as for `StepModel`.
        command: A `vllm serve` line, as for `StepModel.from_command`. Other keywords override it.
        hardware: The chip's name or profile, as for `StepModel`.
        memory_share: The share of the visible memory that the engine takes.
        max_batch_tokens: The most new tokens in a step.
        max_requests: The most requests that run at once.
        home: The folder that holds your own profiles.
        **step_options: `StepModel`'s keywords for a deployment. `engine` is "vllm" by default.

    Returns:
        The account of the device's memory. Its `assumptions` include the deployment's.

    Raises:
        UsageError: An argument is invalid. A model that does not fit is no error: see `fits`.
        ConfigError: The model's config cannot be read, or its architecture is not covered.

    Example:
        >>> from opperf_ml import workflows
        >>> memory = workflows.memory("examples/small-model", hardware="ascend-910b2", tp=2)
        >>> memory.fits, sum(part.size_bytes for part in memory.parts) / 2**30
        (True, 64.0)
    """
    arguments.known_keywords(step_options, OPTION_NAMES, memory)
    options = {name: value for name, value in step_options.items() if value is not None}
    chip = Catalogue(Home.find(home)).hardware(hardware)
    deployment = _deployment(model, command, chip, options)
    account = memory_of(
        deployment,
        memory_share=memory_share,
        max_batch_tokens=max_batch_tokens,
        max_requests=max_requests,
    )
    assumptions = (*deployment.model.assumptions, *deployment.launch_notes, *account.assumptions)
    return replace(account, assumptions=assumptions)


def _deployment(
    model: GivenConfig | None, command: str | None, chip: Hardware, options: Mapping[str, Any]
) -> Deployment:
    if command is not None:
        server = read_server(command, model, **options)
        return Deployment.of(server.config, chip, server.options(chip), server.limits, server.notes)
    with_engine = DeploymentOptions.from_keywords({"engine": "vllm", **options})
    return Deployment.of(read_config(required_model(model)), chip, with_engine)
