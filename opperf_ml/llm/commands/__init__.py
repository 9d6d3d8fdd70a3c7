"""Writing the launch lines that run a deployment as it was priced. `llm.launch` reads them."""

from opperf_ml.llm.backends.launcher import Role
from opperf_ml.llm.commands.lines import Lines, launch_lines, vllm_flags
from opperf_ml.llm.commands.options import launch_options
from opperf_ml.llm.commands.placement import machines_for
from opperf_ml.llm.commands.pool import PoolLaunch
from opperf_ml.llm.commands.refusals import handoff_refusal_of, memory_refusal_of, refusal_of

__all__ = [
    "Lines",
    "PoolLaunch",
    "Role",
    "handoff_refusal_of",
    "launch_lines",
    "launch_options",
    "machines_for",
    "memory_refusal_of",
    "refusal_of",
    "vllm_flags",
]
