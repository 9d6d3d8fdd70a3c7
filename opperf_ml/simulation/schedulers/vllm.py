"""vLLM's way of batching."""

from opperf_ml.simulation.batch import Batch
from opperf_ml.simulation.schedulers.continuous import ContinuousBatching


class VllmScheduler(ContinuousBatching):
    """Decodes come first, and the rest of a step's tokens go to prompts, which are cut to fit."""

    engine = "vllm"

    def fill(self, batch: Batch) -> None:
        self.add_decodes(batch)
        self.add_chunks(batch)
