"""What a deployment holds in a device's memory, worked out as vLLM does when it starts.

vLLM takes a share of the memory that it can see, loads the weights, and runs a *trial step* at its
token budget. What the trial leaves of the share becomes the KV cache.
"""

from opperf_ml.llm.memory.result import CachePages, Memory, MemoryPart, shortfall
from opperf_ml.llm.memory.start_up import MEMORY_SHARE, memory_of

__all__ = ["MEMORY_SHARE", "CachePages", "Memory", "MemoryPart", "memory_of", "shortfall"]
