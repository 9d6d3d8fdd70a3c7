"""The kinds of matrix that a checkpoint may quantise, and the names that it knows them by.

Matrices that an engine fuses into one product, such as a gate and an up projection, are one kind.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from opperf_ml.llm.config import ModelConfig

EXPERTS = "experts"
UP = "up"
DOWN = "down"
SHARED_UP = "shared up"
SHARED_DOWN = "shared down"
MIXER_IN = "mixer in"
MIXER_OUT = "mixer out"
QUERY_UP = "query up"  # Latent attention's, from its narrow queries to every head's.
INDEXER_QUERY = "indexer query"
LINEAR_IN = "linear in"
LINEAR_OUT = "linear out"
HEAD = "head"

# The modules of each kind within a layer, from the kind that usually weighs most to the lightest.
_MODULES = {
    EXPERTS: (
        "{experts}",
        "{experts}.0.{up}",
        "{experts}.0.{down}",
        "{experts}.gate_up_proj",
        "{experts}.down_proj",
    ),
    UP: ("{mlp}.{up}", "{mlp}.gate_up_proj"),
    DOWN: ("{mlp}.{down}",),
    SHARED_UP: ("{shared}.{up}", "{shared}.gate_up_proj"),
    SHARED_DOWN: ("{shared}.{down}",),
    MIXER_IN: ("{attention}.{query}", "{attention}.{fused_query}"),
    MIXER_OUT: ("{attention}.{output}",),
    QUERY_UP: ("{attention}.{query_up}",),
    INDEXER_QUERY: ("{attention}.indexer.wq_b",),
    LINEAR_IN: ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz"),
    LINEAR_OUT: ("linear_attn.out_proj",),
}
LAYER_KINDS = tuple(_MODULES)
KINDS_BESIDE_EXPERTS = LAYER_KINDS[1:]


class _Words(NamedTuple):
    """What one family of models calls the parts of a layer."""

    mlp: str = "mlp"
    up: str = "up_proj"
    down: str = "down_proj"
    experts: str = "mlp.experts"
    shared: str = "mlp.shared_experts"
    attention: str = "self_attn"
    query: str = "q_proj"
    fused_query: str = "qkv_proj"
    query_up: str = "q_b_proj"
    output: str = "o_proj"


_USUAL_WORDS = _Words()
_LATENT_WORDS = _Words(query="q_a_proj", fused_query="fused_qkv_a_proj")
_SPARSE_BLOCK_WORDS = _Words(
    experts="block_sparse_moe.experts", shared="block_sparse_moe.shared_experts"
)
_MIXTRAL_WORDS = _SPARSE_BLOCK_WORDS._replace(up="w3", down="w2")
_GEMMA_MIXTURE_WORDS = _Words(experts="experts", shared="mlp")
# By a part of the architecture's name. Some families are published in two spellings.
_WORDS_OF_FAMILY = {
    "qwen": (_Words(shared="mlp.shared_expert"),),
    "llama4": (
        _Words(
            mlp="feed_forward", experts="feed_forward.experts", shared="feed_forward.shared_expert"
        ),
    ),
    "mixtral": (_MIXTRAL_WORDS,),
    "minimax": (_MIXTRAL_WORDS, _SPARSE_BLOCK_WORDS, _USUAL_WORDS),
    "deepseekv4": (
        _Words(
            experts="ffn.experts",
            shared="ffn.shared_experts",
            up="w3",
            down="w2",
            attention="attn",
            query="wq_a",
            fused_query="fused_wqa_wkv",
            query_up="wq_b",
            output="wo_b",
        ),
        _LATENT_WORDS,
    ),
}
_TEXT_ROOTS = ("model.",)
_MULTIMODAL_ROOTS = ("model.", "model.language_model.", "language_model.model.", "thinker.model.")
_HEAD_NAMES = ("lm_head", "language_model.lm_head", "thinker.lm_head")
_MODULE_OF_LAYER = re.compile(
    r"(?:model\.|language_model\.|thinker\.|llm\.)*"
    r"(?:layers\.(?P<layer>\d{1,6})|mtp\.(?:layers\.)?0)\.(?P<module>.+)"
)


class Place(NamedTuple):
    kind: str
    layer: int  # The layer after the last is the one for multi-token prediction, and has the head.


class Matrix(NamedTuple):
    place: Place
    names: tuple[str, ...]  # Each name that a checkpoint of this model may give it.


class Naming:
    """Goes from a matrix of one model to its names, and back."""

    def __init__(self, config: ModelConfig, layers: int) -> None:
        self._layers = layers
        is_multimodal = "vision_config" in config or "audio_config" in config
        self._roots = _MULTIMODAL_ROOTS if is_multimodal else _TEXT_ROOTS
        self._modules = {kind: _spelled(kind, _words_of(config)) for kind in LAYER_KINDS}
        # A name is recognised in any family's words, but the model's own decide what it means.
        every_family = [_USUAL_WORDS, _LATENT_WORDS, *chain(*_WORDS_OF_FAMILY.values())]
        self._kind_of_module = {
            module: kind for kind in LAYER_KINDS for module in _spelled(kind, every_family)
        }
        for kind, modules in self._modules.items():
            self._kind_of_module |= dict.fromkeys(modules, kind)

    def matrix(self, place: Place) -> Matrix:
        if place.kind == HEAD:
            return Matrix(place, _HEAD_NAMES)
        prefixes = [f"{root}layers.{place.layer}." for root in self._roots]
        if place.layer == self._layers:
            prefixes.append("mtp.layers.0.")
        modules = self._modules[place.kind]
        return Matrix(place, tuple(prefix + module for prefix in prefixes for module in modules))

    def place_of(self, name: str) -> Place | None:
        """None for any other module: a norm, a router, a tower's, or an expert after the first."""
        if name in _HEAD_NAMES:
            return Place(HEAD, self._layers)
        parts = _MODULE_OF_LAYER.fullmatch(name)
        if not parts or parts["module"] not in self._kind_of_module:
            return None
        return Place(self._kind_of_module[parts["module"]], int(parts["layer"] or self._layers))


def _words_of(config: ModelConfig) -> Sequence[_Words]:
    if config.get("enable_moe_block"):
        return [_GEMMA_MIXTURE_WORDS]
    name = str(config.get("architectures") or config.get("model_type")).lower().replace("_", "")
    for family, words in _WORDS_OF_FAMILY.items():
        if family in name:
            return words
    return [_LATENT_WORDS if config.get("q_lora_rank") else _USUAL_WORDS]


def _spelled(kind: str, spellings: Sequence[_Words]) -> set[str]:
    return {module.format(**words._asdict()) for words in spellings for module in _MODULES[kind]}
