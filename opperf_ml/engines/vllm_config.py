"""Building a step model from the config of a running vLLM."""

import logging
import warnings
from typing import Any

from vllm import envs
from vllm.config import ModelConfig as VllmModelConfig
from vllm.config import VllmConfig

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.config import DESCRIPTION, read_config
from opperf_ml.llm.options import MOST_CAPTURED_TOKENS
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)

# The keys under which a checkpoint says how it is quantised.
_QUANTISATION_KEYS = (DESCRIPTION, "quantization_config", "quantize")
# The weights' type that each of vLLM's methods gives, where the checkpoint does not say.
_DTYPE_OF_QUANTISATION = {"fp8": "fp8", "ascend": "w8a8"}
_NARROW_KV_DTYPES = ("fp8", "int8")


def step_model(config: VllmConfig, hardware: str) -> StepModel:
    """Build the model of vLLM's steps on this chip.

    An unknown architecture is approximated, since observing steps makes up for that.
    """
    _refuse_unmodelled(config)
    checkpoint = _checkpoint_config(config)
    parallel = config.parallel_config
    speculative = config.speculative_config
    expert_ranks = _expert_ranks(config, checkpoint)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        step = StepModel(
            checkpoint,
            hardware,
            tp=parallel.tensor_parallel_size,
            ep=expert_ranks,
            pp=parallel.pipeline_parallel_size,
            pp_layers=_stage_layers(config),
            dcp=parallel.decode_context_parallel_size,
            pcp=parallel.prefill_context_parallel_size,
            dtype=_weights_dtype(config.model_config, checkpoint),
            kv_dtype=_kv_dtype(config.cache_config.cache_dtype),
            speculative_tokens=speculative.num_speculative_tokens if speculative else 0,
            draft=_draft(speculative.method or "") if speculative else None,
            engine="vllm",
            graph_mode=_graph_mode(config),
            capture_sizes=_capture_sizes(config),
            approximate=True,
        )
    for notice in notices:
        log.info("%s", notice.message)
    return step


def _refuse_unmodelled(config: VllmConfig) -> None:
    model = config.model_config
    if model.is_encoder_decoder or model.runner_type != "generate":
        raise ConfigError("only decoder-only models that generate text are modelled")


def _checkpoint_config(config: VllmConfig) -> dict[str, Any]:
    """Return the model's config as vLLM runs it, with any description of its quantisation."""
    model = config.model_config
    checkpoint = read_config(model.hf_config.to_dict())
    # vLLM-Ascend has read it already, whether from a folder or from a hub.
    if description := getattr(config.quant_config, "quant_description", None):
        checkpoint[DESCRIPTION] = description
    checkpoint["torch_dtype"] = str(model.dtype)
    return checkpoint


def _expert_ranks(config: VllmConfig, checkpoint: dict[str, Any]) -> int:
    parallel = config.parallel_config
    has_experts = bool(read_architecture(checkpoint, approximate=True).experts)
    groups = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    if has_experts and (parallel.enable_expert_parallel or parallel.data_parallel_size > 1):
        return parallel.tensor_parallel_size * groups
    return 1


def _stage_layers(config: VllmConfig) -> tuple[int, ...] | None:
    """Return each pipeline stage's layers, where the user has chosen them."""
    partition = envs.VLLM_PP_LAYER_PARTITION
    if not partition or config.parallel_config.pipeline_parallel_size == 1:
        return None
    return tuple(map(int, partition.split(",")))


def _weights_dtype(model: VllmModelConfig, checkpoint: dict[str, Any]) -> str | None:
    """Return None where the checkpoint settles the type."""
    if any(checkpoint.get(key) for key in _QUANTISATION_KEYS):
        return None
    return _DTYPE_OF_QUANTISATION.get(model.quantization, str(model.dtype))


def _kv_dtype(cache_dtype: str) -> str | None:
    """Return the narrow type in one of vLLM's names, such as "fp8_e4m3", if it has one."""
    return next((dtype for dtype in _NARROW_KV_DTYPES if dtype in cache_dtype), None)


def _graph_mode(config: VllmConfig) -> str | None:
    """Return None, which is the engine's default, where vLLM has not settled the mode."""
    if config.model_config.enforce_eager:
        return "none"
    mode = config.compilation_config.cudagraph_mode
    return None if mode is None else mode.name.lower()


def _capture_sizes(config: VllmConfig) -> list[int]:
    if _graph_mode(config) == "none":
        return []
    sizes = config.compilation_config.cudagraph_capture_sizes or []
    return [size for size in sizes if size <= MOST_CAPTURED_TOKENS]


def _draft(method: str) -> str:
    """Return our name for one of vLLM's methods of speculating."""
    if "mtp" in method:
        return "mtp"
    if "ngram" in method or method == "suffix":
        return "none"
    return "eagle3"  # Any other small draft model is nearest to EAGLE's.
