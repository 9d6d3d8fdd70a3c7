"""What the engine holds beside weights and cache: its trial step's peak, graphs and buffers.

The trial step has as many tokens as the budget allows. It runs any encoder, then the layers with
attention itself left out, and then samples a token for as many requests as may run at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.llm.architecture import Tower
from opperf_ml.llm.backends.memory_rules import GROUP_MIB, MemoryRules, StepLimits
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import MEAN_TOKENS, TOKENS
from opperf_ml.llm.memory.result import MemoryPart, Source
from opperf_ml.llm.memory.weights import element_bytes, runs_experts
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.stages import Stage

_HIDDEN_STATES = assumed(
    3, "The embeddings, the residual and a sublayer's input stay alive beside its widest operator."
)
_FP32_BYTES = 4


class _Call(NamedTuple):
    """An operator as the trial step runs it."""

    operator: Operator
    shape: Shape
    worth: float  # More than 1 where the step is too large for one shape.

    @property
    def tensor_bytes(self) -> float:
        """Its inputs and outputs, which are all that it moves but its weights."""
        family = self.operator.family
        _, moved_bytes = family.work(family.as_record(self.shape))
        if weights := family.weight_count(self.shape):
            moved_bytes -= weights * DTYPES[self.shape["dtype"]].weight_bits / 8
        return self.worth * max(moved_bytes, 0)


@dataclass(frozen=True)
class TrialStep:
    """The trial step on one device of a stage, which runs these `operators`."""

    deployment: Deployment
    stage: Stage
    operators: Sequence[Operator]
    rules: MemoryRules
    limits: StepLimits

    def parts(self) -> list[MemoryPart]:
        parts = [*self._activation_parts(), self._graph_part(), *self._buffer_parts()]
        return [part for part in parts if part.size_bytes]

    def _activation_parts(self) -> list[MemoryPart]:
        """Those of whichever phase of the step holds the most."""
        calls = list(self._calls())
        experts = _part("experts' rows", "activations", self._expert_bytes(calls), "computed")
        lasting = [experts] if self.rules.keeps_expert_buffers else []
        hidden_states = self._hidden_states(_HIDDEN_STATES)
        other_calls = [call for call in calls if not runs_experts(call.operator)]
        widest = max(other_calls, key=lambda call: call.tensor_bytes)
        tensors = _part(widest.operator.name, "activations", widest.tensor_bytes, "computed")
        phases = [[hidden_states, tensors, *lasting], [hidden_states, experts]]
        if self.stage.is_last:
            phases.append([self._hidden_states(1), self._sampling_part(), *lasting])
        towers = self.deployment.model.towers if self.stage.is_first else ()
        phases += [[self._encoder_part(tower)] for tower in towers]
        peak = max(phases, key=lambda parts: sum(part.size_bytes for part in parts))
        if not towers:
            return peak
        encoded_tokens = max(map(self._encoded_tokens, towers))
        outputs = encoded_tokens * self.deployment.model.hidden * element_bytes(self.deployment)
        return [*peak, _part("encoder's outputs", "activations", outputs, "computed")]

    @property
    def _tokens(self) -> int:
        return ceil_div(self.limits.max_batch_tokens, self.deployment.pcp)

    @property
    def _source_of_costs(self) -> Source:
        return "fitted" if self.rules.is_fitted else "assumed"

    def _calls(self) -> Iterator[_Call]:
        load = Load.counted(self._tokens)
        for operator in self.operators:
            if operator.driver in (TOKENS, MEAN_TOKENS):
                sized = operator.sized(load)
                if sized.runs[0]:
                    yield _Call(operator, operator.family.decode(sized.codes[0]), sized.worth[0])

    def _hidden_states(self, copies: int) -> MemoryPart:
        elements = copies * self._tokens * self.deployment.model.hidden
        size_bytes = elements * element_bytes(self.deployment)
        return _part("hidden states", "activations", size_bytes, "computed")

    def _expert_bytes(self, calls: Sequence[_Call]) -> float:
        """Two buffers have a row for each choice of each token that reaches the experts' kernel.

        Where ranks exchange tokens, the largest exchange is held as sent and as received.
        """
        elements = 0.0
        for call in calls:
            if runs_experts(call.operator):
                rows = call.worth * call.shape["tokens"] * call.shape["topk"]
                row_width = max(call.shape["hidden"], 2 * call.shape["intermediate"])
                elements = max(elements, 2 * rows * row_width)
        if not elements:
            return 0
        exchanges = [call.tensor_bytes for call in calls if call.operator.family.across_devices]
        return elements * element_bytes(self.deployment) + 2 * max(exchanges, default=0)

    def _sampling_part(self) -> MemoryPart:
        deployment = self.deployment
        requests = min(self.limits.max_requests, self.limits.max_batch_tokens)
        logit_bytes = deployment.decode_tokens * element_bytes(deployment)
        copy_bytes = self.rules.costs.sampler_copies * _FP32_BYTES
        size_bytes = requests * deployment.model.vocabulary * (logit_bytes + copy_bytes)
        source = self._source_of_costs if copy_bytes else "computed"
        return _part("logits and sampling", "activations", size_bytes, source)

    def _encoded_tokens(self, tower: Tower) -> int:
        """An encoder's budget is the step's, or the largest image if that is more."""
        return max(self.limits.max_batch_tokens, tower.most_patches // tower.patches_per_token)

    def _encoder_part(self, tower: Tower) -> MemoryPart:
        deployment = self.deployment
        patches = self._encoded_tokens(tower) * tower.patches_per_token
        mlp_width = deployment.share(tower.mlp_width) if tower.split_parameters else tower.mlp_width
        patch_elements = self.rules.costs.encoder_copies * tower.width + 2 * mlp_width
        size_bytes = patches * patch_elements * element_bytes(deployment)
        # Logs of like encoders differ by more than twofold, so the fit settles little.
        return _part(f"{tower.modality} encoder's trial", "activations", size_bytes, "assumed")

    def _graph_part(self) -> MemoryPart:
        options = self.deployment.options
        is_eager = options.graph_mode == "none" or options.capture_sizes == ()
        layers = 0 if is_eager else len(self.stage.layers)
        size_bytes = layers * self.rules.costs.graph_layer_mib * MIB
        return _part("captured graphs", "graphs", size_bytes, self._source_of_costs)

    def _buffer_parts(self) -> Iterator[MemoryPart]:
        deployment = self.deployment
        costs = self.rules.costs
        source = self._source_of_costs
        yield _part("runtime, outside torch", "buffers", costs.runtime_gib * GIB, source)
        shares_experts = bool(deployment.model.experts) and deployment.token_groups > 1
        expert_ranks = deployment.expert_devices if shares_experts else deployment.ep
        group_sizes = (deployment.tp, expert_ranks, deployment.pp, deployment.dcp, deployment.pcp)
        if groups := sum(ranks > 1 for ranks in group_sizes):
            size_bytes = costs.library_gib * GIB + groups * GROUP_MIB * MIB
            yield _part("communication", "buffers", size_bytes, source)
        if self._sends_rows_to_experts():
            yield _part("dispatch to experts", "buffers", costs.dispatch_gib * GIB, source)

    def _sends_rows_to_experts(self) -> bool:
        """Whether any step does, as opposed to giving every device every token."""
        return any(operator.name.startswith(("dispatch", "MC2")) for operator in self.operators)


def _part(name: str, kind: str, size_bytes: float, source: Source) -> MemoryPart:
    return MemoryPart(name, kind, int(size_bytes), source)
