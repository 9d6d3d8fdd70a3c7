"""The model that a plan is for, and what all of its deployments have in common."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.llm import commands
from opperf_ml.llm.config import GivenConfig, ModelConfig, read_config
from opperf_ml.llm.limits import NO_LIMITS, ServerLimits
from opperf_ml.llm.memory import MEMORY_SHARE
from opperf_ml.llm.options import SPLIT_OPTION_NAMES, DeploymentOptions
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.step.carry import carried
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._arguments import (
    checked_step_options,
    launched_server,
    required_model,
    step_model,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    name: PathOrName | None  # As launch lines are to name the model.
    config: ModelConfig
    options: DeploymentOptions  # All but the split.
    given_degrees: Mapping[str, Any]  # Those of a split that the caller set.
    memory_share: float
    launched_batch_tokens: int | None
    correction: PathOrName | None
    home: PathOrName | None
    _carry_notes: dict[int, str] = field(default_factory=dict, repr=False)

    def chip(self, hardware: PathOrName | None) -> Hardware:
        return Catalogue(Home.find(self.home)).hardware(hardware)

    def step(self, hardware: PathOrName | None, options: DeploymentOptions) -> StepModel:
        step = step_model(self.config, hardware, self.home, asdict(options))
        if self.correction is None:
            return step
        corrected, note = carried(self.correction, step)
        self._carry_notes[id(corrected)] = note
        return corrected

    def carry_note(self, step: StepModel) -> str:
        """What was lost in carrying the correction to this step model's split, if anything."""
        return self._carry_notes.get(id(step), "")

    def launch_fields(
        self, servers: commands.PoolLaunch, prefill: commands.PoolLaunch | None = None
    ) -> dict[str, Any]:
        """The fields of a `Candidate` that say what to start."""
        lines = commands.launch_lines(self.name, self.config, servers, prefill)
        return {
            "tp": servers.deployment.tp,
            "ep": servers.deployment.ep,
            "replicas": servers.replicas,
            "servers": servers.servers,
            "concurrency": servers.max_requests,
            "max_requests": servers.max_requests,
            "max_batch_tokens": servers.max_batch_tokens,
            "flags": commands.vllm_flags(self.config, servers),
            "machines": commands.machines_for([prefill, servers] if prefill else [servers]),
            "commands": lines.commands,
            "command_roles": lines.roles,
            "command_machines": lines.machines,
            "launch_notes": lines.notes,
        }


def subject_of(
    model: GivenConfig | None,
    step_options: Mapping[str, Any],
    memory_share: float | None,
    home: PathOrName | None,
) -> Subject:
    keywords = {"engine": "vllm", **checked_step_options(model, step_options)}
    correction = keywords.pop("correction", None)
    degrees = {name: keywords.pop(name) for name in SPLIT_OPTION_NAMES if name in keywords}
    name = model if isinstance(model, str | os.PathLike) else None
    if server := launched_server(model, keywords):
        name = server.model_name or name
        config = server.config
        keywords = {**server.keywords, **dict.fromkeys(SPLIT_OPTION_NAMES)}
        limits = server.limits
        _warn_of_dropped_settings(limits)
    else:
        config = read_config(required_model(model))
        limits = NO_LIMITS
    if memory_share is None:
        memory_share = limits.memory_share or MEMORY_SHARE
    return Subject(
        name=name,
        config=config,
        options=DeploymentOptions.from_keywords(keywords),
        given_degrees=degrees,
        memory_share=arguments.positive("memory_share", memory_share, most=1),
        launched_batch_tokens=limits.max_batch_tokens,
        correction=correction,
        home=home,
    )


def _warn_of_dropped_settings(limits: ServerLimits) -> None:
    is_set = {
        "the longest request": limits.max_request_tokens is not None,
        "the cache's block size": limits.block_tokens is not None,
        "the cache's size": limits.kv_bytes is not None,
        "no prefix caching": limits.prefix_caching is False,
        "no chunked prefill": limits.chunked_prefill is False,
        "no async scheduling": limits.async_scheduling is False,
    }
    if dropped := [setting for setting in is_set if is_set[setting]]:
        log.warning(
            "warning: a plan chooses its own limits, so its figures and lines leave out these"
            " settings of the command: %s",
            ", ".join(dropped),
        )
