"""A model on a chip: how it is split, in which types it runs, and under which engine."""

from dataclasses import dataclass, replace
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import ConfigError, UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.architectures import architecture
from opperf_ml.llm.architectures.parts import Architecture, GroupedAttention, LinearAttention
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.engine import Engine
from opperf_ml.llm.options import DRAFTS, DeploymentOptions
from opperf_ml.llm.precision import NoArithmeticError, Precision
from opperf_ml.ops import collective, elementwise

MODEL_KERNELS = frozenset((*elementwise.MODEL_KINDS, *collective.MODEL_KINDS))
_MOST_RANKS = 4096
_MOST_SPECULATIVE_TOKENS = 64


@dataclass(frozen=True)
class Deployment:
    model: Architecture
    hardware: Hardware
    tp: int
    ep: int
    precision: Precision
    engine: Engine
    speculative_tokens: int
    draft: str
    kernels: frozenset[str] = (
        frozenset()
    )  # Of `MODEL_KERNELS`, those priced as themselves and not as a like op.

    @classmethod
    def of(
        cls, settings: ModelConfig, hardware: Hardware, options: DeploymentOptions
    ) -> "Deployment":
        tp, ep, dtype, kv_dtype, approximate = (
            options.tp,
            options.ep,
            options.dtype,
            options.kv_dtype,
            options.approximate,
        )
        speculative_tokens, engine, capture_sizes, draft = (
            options.speculative_tokens,
            options.engine,
            options.capture_sizes,
            options.draft,
        )
        model = architecture(settings, approximate)
        check_split(model, tp, ep)
        try:
            precision = Precision.of(settings, hardware, bool(model.experts), dtype, kv_dtype)
        except (ConfigError, NoArithmeticError) as refusal:
            if not approximate:
                raise
            nearest = "w8a8" if isinstance(refusal, NoArithmeticError) else None
            precision = Precision.of({}, hardware, bool(model.experts), dtype or nearest, kv_dtype)
            assumed = (
                f"{str(refusal).partition(';')[0]}, so the weights are taken as {precision.name}"
            )
            model = replace(model, assumptions=(*model.assumptions, assumed))
        drafted = arguments.whole(
            "speculative_tokens", speculative_tokens, 0, _MOST_SPECULATIVE_TOKENS
        )
        served_by = Engine.of(engine, hardware, 1 + drafted, capture_sizes)
        if served_by.name == "trtllm" and precision.name == "fp8" and kv_dtype in (None, "auto"):
            precision = replace(
                precision, cache="fp8"
            )  # Its fp8 checkpoints come with scales for the cache.
        return cls(
            model, hardware, tp, ep, precision, served_by, drafted, _draft(model, draft, drafted)
        )

    @property
    def replicas(self) -> int:
        """Past tp, ep spans data-parallel replicas."""
        return max(self.ep // self.tp, 1)

    @property
    def decode_tokens(self) -> int:
        return 1 + self.speculative_tokens

    @property
    def on_ascend(self) -> bool:
        return self.hardware.vendor == "ascend"

    def share(self, size: int) -> int:
        """One device's part of a dimension that tensor parallelism splits."""
        return -(-size // self.tp)


def check_split(model: Architecture, tp: int, ep: int) -> None:
    for mixer in (block.mixer for block in model.blocks):
        if mixer.heads % tp:
            raise UsageError(
                f"tp is {tp}; it must divide the model's {mixer.heads} attention heads"
            )
        if isinstance(mixer, GroupedAttention) and mixer.kv_heads % tp and tp % mixer.kv_heads:
            raise UsageError(
                f"tp is {tp}; it must be a divisor or a multiple of the model's {mixer.kv_heads} KV heads"
            )
        if isinstance(mixer, LinearAttention) and mixer.key_heads % tp:
            raise UsageError(
                f"tp is {tp}; it must divide the model's {mixer.key_heads} linear attention key heads"
            )
    if ep == 1:
        return
    if not model.experts:
        raise UsageError(f"ep is {ep}, but the model has no experts")
    if ep > model.experts.count:
        raise UsageError(
            f"ep is {ep}; it must be at most the model's {model.experts.count} experts"
        )
    if tp % ep and ep % tp:
        raise UsageError(f"ep is {ep}; it must be a divisor or a multiple of tp ({tp})")


def _draft(model: Architecture, asked: Any, drafted: int) -> str:
    usual = "mtp" if model.has_mtp else "eagle3"
    draft = usual if asked is None else arguments.one_of("draft", asked, DRAFTS)
    return draft if drafted else "none"
