"""SGLang's way of batching."""

from opperf_ml.simulation.batch import Batch
from opperf_ml.simulation.schedulers.continuous import ContinuousBatching


class SglangScheduler(ContinuousBatching):
    """It runs a step of prompts whenever it can admit one, and the decodes wait meanwhile."""

    engine = "sglang"
    decodes_beside_prompts = False

    def fill(self, batch: Batch) -> None:
        self.add_chunks(batch)
        if not batch.chunks:
            self.add_decodes(batch)
