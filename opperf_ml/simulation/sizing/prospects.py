"""Which splits can run at all, and how promising each is. Nothing here is simulated."""

from dataclasses import dataclass, field
from typing import NamedTuple

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import Split
from opperf_ml.simulation.sizing.demand import Demand, longest_request_tokens
from opperf_ml.simulation.sizing.ideal import ideal_of
from opperf_ml.simulation.sizing.workshop import Workshop, has_room_to_spare


class Prospect(NamedTuple):
    split: Split
    ideal_rate: float  # Of one group.
    lacks_cache: bool


@dataclass(frozen=True)
class Survey:
    """Every split of the scope, sorted by whether a server of it starts."""

    runnable: dict[Split, Memory] = field(default_factory=dict)
    too_small: dict[Split, Memory] = field(default_factory=dict)
    refused: dict[Split, str] = field(default_factory=dict)


def survey(workshop: Workshop, demand: Demand, role: Role) -> Survey:
    longest = longest_request_tokens(demand.sample)
    result = Survey()
    for split in workshop.splits():
        if refusal := workshop.refusal(split, role):
            result.refused[split] = refusal
            continue
        memory = workshop.roomiest_memory(split, role)
        has_room = has_room_to_spare(memory, longest)
        (result.runnable if has_room else result.too_small)[split] = memory
    return result


def prospect_of(
    workshop: Workshop, demand: Demand, role: Role, split: Split, memory: Memory
) -> Prospect:
    traffic = demand.sample.prompts_alone() if role is Role.PREFILL else demand.sample
    step = workshop.step(split, role, workshop.usual_requests)
    ideal = ideal_of(step, memory, role, traffic, demand.targets.tpot_us, demand.accept_length)
    return Prospect(split, ideal.rate, ideal.lacks_cache and role is not Role.PREFILL)
