"""How long `plan` takes to size a fleet for a real log, beside one simulation of its answer.

python experiments/plan_speed.py [dense] [split] [deadlines]
"""

import sys
import tempfile
import time
import warnings
from typing import Any

from public_data import data_folder

from opperf_ml import Pool, StepModel, UnmeasuredWarning, simulate
from opperf_ml.workflows import FleetCandidate, FleetPlan, plan, warmup

CHIP = "ascend-910-9392"
RATE = 20
TARGETS = {"ttft_ms": 2000, "tpot_ms": 100}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("Qwen3-32B", {}),
    "split": ("DeepSeek-V3.2", {"split": "yes"}),
    "deadlines": ("Qwen3-32B", {"deadlines": True}),
}


def pool_of(leader: FleetCandidate, role: str, **settings: Any) -> StepModel:
    """Read a pool's first launch line back."""
    line = leader.commands[leader.command_roles.index(role)]
    return StepModel.from_command(line, CHIP, **settings)


def simulate_lines(leader: FleetCandidate, load: dict[str, Any], **settings: Any) -> str:
    prefill = None
    if leader.prefill:
        prefill = Pool(pool_of(leader, "prefill", **settings), leader.prefill.replicas)
    step = pool_of(leader, "decode" if prefill else "whole", **settings)
    run = simulate(step, replicas=leader.replicas, prefill=prefill, **load)
    return f"p99 TTFT {run.p99_ttft_us / 1000:,.0f} ms, TPOT {run.p99_tpot_us / 1000:.1f} ms"


def report(case: str, home: str) -> None:
    model, keywords = CASES[case]
    config = data_folder() / f"steps/configs/{model}.json"
    load = {"arrivals": data_folder() / "traces/azure_conv.csv", "rate": RATE}
    started = time.perf_counter()
    result = plan(config, hardware=CHIP, dtype="w8a8", home=home, **load, **TARGETS, **keywords)
    plan_s = time.perf_counter() - started
    assert isinstance(result, FleetPlan)
    leader = result.best[0]
    print(
        f"{case}: {model} takes {leader.devices} dies ({leader.fast_devices} to"
        f" {leader.slow_devices}), found in {plan_s:.0f} s"
    )
    if result.stock:
        print(f"  under the engine's own scheduler, {result.stock.devices} dies")
        load |= TARGETS

    started = time.perf_counter()
    latencies = simulate_lines(leader, load, config=config, dtype="w8a8", home=home)
    simulate_s = time.perf_counter() - started
    print(f"  its lines, read back and simulated: {latencies}")
    print(f"  the plan took as long as {plan_s / simulate_s:.1f} such calls of `simulate`")


def main() -> None:
    warnings.simplefilter("ignore", UnmeasuredWarning)
    with tempfile.TemporaryDirectory() as home:
        warmup()
        for case in sys.argv[1:] or CASES:
            report(case, home)


if __name__ == "__main__":
    main()
