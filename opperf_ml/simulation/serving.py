"""One run: a client, a replica and the logs, connected on one event loop."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from opperf_ml.simulation.events import EventLoop
from opperf_ml.simulation.metrics import RequestLog, StepLog
from opperf_ml.simulation.pricing import OtherRanks, StepPricer
from opperf_ml.simulation.replica import Replica, StretchListener
from opperf_ml.simulation.schedulers.base import BatchingRules, Scheduler
from opperf_ml.simulation.schedulers.vllm import VllmScheduler
from opperf_ml.simulation.traffic import Client, Traffic
from opperf_ml.step.prefill_budget import prompt_budget
from opperf_ml.step.step_model import StepModel


class Served(NamedTuple):
    """What was recorded of one run."""

    request_log: RequestLog
    step_log: StepLog


@dataclass(frozen=True)
class Server:
    """A step model and the way in which it batches. Each run starts from an empty replica."""

    step: StepModel
    rules: BatchingRules
    target_us: float | None = None  # Prompts are cut so that a step takes no longer...
    quantile: float | None = None  # ...at this quantile of its predicted time.

    def serve(
        self, traffic: Traffic, slowdown: float = 1.0, listeners: Iterable[StretchListener] = ()
    ) -> Served:
        """Serve all the traffic, with every step's time multiplied by `slowdown`."""
        loop = EventLoop()
        pricer = StepPricer(self.step, slowdown, self._other_ranks(traffic))
        replica = Replica(loop, self._scheduler(slowdown), pricer)
        client = Client(loop, traffic, replica.receive)
        request_log = RequestLog(traffic)
        step_log = StepLog(self.target_us)
        replica.stretch_listeners += [step_log.record, *listeners]
        replica.finish_listeners += [request_log.record, client.on_finish]
        client.start()
        loop.run()
        return Served(request_log, step_log)

    def _scheduler(self, slowdown: float) -> Scheduler:
        cut_budget = None
        if self.target_us:
            # The step model knows nothing of the slowdown, so its target is that much tighter.
            cut_budget = partial(prompt_budget, self.step, self.target_us / slowdown, self.quantile)
        return VllmScheduler(self.rules, 1 + self.step.speculative_tokens, cut_budget)

    def _other_ranks(self, traffic: Traffic) -> OtherRanks | None:
        """Return the ranks whose prompts hold up this one's decodes, if any do."""
        if self.step.replicas == 1 or traffic.is_in_step or self.rules.decode_only:
            return None
        return OtherRanks(
            count=self.step.replicas - 1,
            mean_input_tokens=float(traffic.input_tokens.mean()),
            mean_output_tokens=float(traffic.output_tokens.mean()),
            prompt_budget=self.rules.max_batch_tokens,
        )
