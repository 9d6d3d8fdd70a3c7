"""The weights on one device of a pipeline stage, by kind."""

from collections import Counter
from collections.abc import Sequence

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.backends.memory_rules import MemoryRules
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import LOGITS
from opperf_ml.llm.layers.latent_attention import LatentAttention
from opperf_ml.llm.memory.caches import layers_of
from opperf_ml.llm.memory.result import MemoryPart
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.stages import Stage

_EMBEDDING_AND_HEAD = "embedding and LM head"
_DRAFT = "draft model"


def weight_parts(
    deployment: Deployment,
    stage: Stage,
    operators: Sequence[Operator],
    rules: MemoryRules,
    batch_tokens: int,
) -> list[MemoryPart]:
    """All that vLLM's log counts as weights, which is whatever loading the model allocates."""
    model = deployment.model
    sizes = Counter({_EMBEDDING_AND_HEAD: _embedding_bytes(deployment, stage)})
    for operator in operators:
        sizes[_name_of_weights(operator)] += int(operator.weight_bytes)
    if rules.copies_latent_weights:
        sizes["copies for latent attention"] = _latent_copy_bytes(deployment, stage)
    table_sizing = (deployment.tp, element_bytes(deployment), batch_tokens)
    sizes["tables"] = model.tables.device_bytes(*table_sizing)
    if stage.is_last and deployment.draft == "mtp":
        sizes[_DRAFT] += model.mtp_tables.device_bytes(*table_sizing)
    for tower in model.towers if stage.is_first else ():
        whole_parameters = tower.parameters - tower.split_parameters
        parameters = whole_parameters + ceil_div(tower.split_parameters, deployment.tp)
        sizes[f"{tower.modality} encoder"] += parameters * element_bytes(deployment)
    return [MemoryPart(name, "weights", size, "computed") for name, size in sizes.items() if size]


def element_bytes(deployment: Deployment) -> int:
    """The size of one number of the activations, or of a weight that is never quantised."""
    return DTYPES[deployment.precision.activations].weight_bits // 8


def runs_experts(operator: Operator) -> bool:
    return "experts" in operator.shape


def _name_of_weights(operator: Operator) -> str:
    if operator.name.startswith("draft "):
        return _DRAFT
    if operator.driver == LOGITS:
        return _EMBEDDING_AND_HEAD
    return "routed experts" if runs_experts(operator) else "attention and dense MLPs"


def _embedding_bytes(deployment: Deployment, stage: Stage) -> int:
    model = deployment.model
    is_the_heads_matrix = model.tied_embeddings and stage.is_last
    if is_the_heads_matrix or not stage.is_first:
        return 0
    return deployment.share(model.vocabulary) * model.hidden * element_bytes(deployment)


def _latent_copy_bytes(deployment: Deployment, stage: Stage) -> int:
    """Prompts expand their keys with the matrix that decodes absorb, so both forms are kept.

    Sparse attention is always absorbed, and needs only one.
    """
    elements = 0
    for (mixer, _), count in layers_of(deployment, stage).items():
        if isinstance(mixer, LatentAttention) and not mixer.topk:
            expanded_width = deployment.share(mixer.heads) * (mixer.nope_dim + mixer.value_dim)
            elements += count * expanded_width * mixer.kv_rank
    return elements * element_bytes(deployment)
