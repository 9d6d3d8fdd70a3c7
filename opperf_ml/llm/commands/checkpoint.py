"""Comparing the checkpoint at hand with the types that were priced."""

from dataclasses import replace

from opperf_ml.core.dtypes import SPELLINGS
from opperf_ml.core.errors import OpperfError
from opperf_ml.llm.backends.launcher import TORCH_DTYPES, Checkpoint
from opperf_ml.llm.config import DESCRIPTION, ModelConfig
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.precision import Precision, read_precision
from opperf_ml.llm.quantization.schemes import names_its_method


def checkpoint_of(config: ModelConfig, deployment: Deployment) -> Checkpoint:
    priced = deployment.precision
    stored = _stored_precision(config, deployment)
    stated = str(config.get("torch_dtype") or config.get("dtype"))
    is_as_priced = stored is not None and stored.storages == priced.storages
    has_narrow_cache = stored is not None and stored.cache not in TORCH_DTYPES
    return Checkpoint(
        dtype=priced.name,
        activations=priced.activations,
        cache=priced.cache,
        stated_activations=SPELLINGS.get(stated, stated),
        stored_cache=stored.cache if stored and is_as_priced and has_narrow_cache else None,
        is_as_priced=is_as_priced,
        is_plain=is_plain(config) and stored is not None and not stored.storages,
        names_its_method=names_its_method(config),
        has_own_code=bool(config.get("auto_map")),
        has_indexer=bool(config.get("index_topk")),
    )


def is_plain(config: ModelConfig) -> bool:
    """Whether the checkpoint says nothing of quantised weights."""
    return not (names_its_method(config) or config.get(DESCRIPTION) or config.get("quantize"))


def _stored_precision(config: ModelConfig, deployment: Deployment) -> Precision | None:
    """None if the checkpoint is of a kind that is not covered, or that the chip cannot run."""
    try:
        return read_precision(
            config,
            deployment.hardware,
            replace(deployment.options, dtype=None, kv_dtype=None, approximate=False),
            layers=len(deployment.model.layers),
            has_experts=bool(deployment.model.experts),
        )
    except OpperfError:
        return None
