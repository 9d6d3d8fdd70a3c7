"""vLLM's config as a step model."""

import logging
import warnings
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.config import DESCRIPTION, read_config
from opperf_ml.llm.options import MOST_CAPTURED_TOKENS
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)

_UNMODELLED = {
    "pipeline_parallel_size": "pipeline parallelism",
    "decode_context_parallel_size": "context parallelism",
    "prefill_context_parallel_size": "context parallelism",
}


def step_model(config: Any, hardware: str) -> StepModel:
    """`config` is a `VllmConfig`. An unknown architecture is approximated, since observing makes up for that."""
    model, parallel, speculative = (
        config.model_config,
        config.parallel_config,
        config.speculative_config,
    )
    for name, what in _UNMODELLED.items():
        if getattr(parallel, name, 1) > 1:
            raise ConfigError(f"{what} is not modelled")
    if model.is_encoder_decoder or model.runner_type != "generate":
        raise ConfigError("only decoder-only models that generate text are modelled")
    settings, dtype = read_config(model.hf_config.to_dict()), str(model.dtype)
    if (Path(model.model) / DESCRIPTION).exists():
        settings[DESCRIPTION] = read_config(model.model)[DESCRIPTION]
    settings["torch_dtype"] = dtype
    is_described = any(
        settings.get(name) for name in (DESCRIPTION, "quantization_config", "quantize")
    )
    has_experts = bool(read_architecture(settings, approximate=True).experts)
    shares_experts = has_experts and (
        parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    )
    sizes = [] if model.enforce_eager else config.compilation_config.cudagraph_capture_sizes or []
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        step = StepModel(
            settings,
            hardware,
            tp=parallel.tensor_parallel_size,
            ep=parallel.tensor_parallel_size * parallel.data_parallel_size if shares_experts else 1,
            dtype=None
            if is_described
            else {"fp8": "fp8", "ascend": "w8a8"}.get(model.quantization, dtype),
            kv_dtype=next(
                (each for each in ("fp8", "int8") if each in config.cache_config.cache_dtype), None
            ),
            speculative_tokens=speculative.num_speculative_tokens if speculative else 0,
            draft=_draft(speculative.method or "") if speculative else None,
            engine="vllm",
            capture_sizes=[each for each in sizes if each <= MOST_CAPTURED_TOKENS],
            approximate=True,
        )
    for notice in notices:
        log.info("%s", notice.message)
    return step


def _draft(method: str) -> str:
    """Any other small draft model is nearest to EAGLE's."""
    return (
        "mtp"
        if "mtp" in method
        else "none"
        if "ngram" in method or method == "suffix"
        else "eagle3"
    )
