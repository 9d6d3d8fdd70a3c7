"""TensorRT-LLM's way of batching."""

from opperf_ml.simulation.batch import Batch
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.continuous import ContinuousBatching


class TrtllmScheduler(ContinuousBatching):
    """Decodes come first, and then whole prompts that fit. No request is ever preempted."""

    engine = "trtllm"
    chunks_by_default = False

    def fill(self, batch: Batch) -> None:
        self.add_decodes(batch)
        self.add_chunks(batch)

    def has_room_for(self, request: Request) -> bool:
        return self._cache.lasts_to_the_end(request)
