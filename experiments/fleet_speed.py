"""How long a large fleet takes to simulate, beside release aeba5ca's time for one replica.

    python experiments/fleet_speed.py [REQUESTS]

Both serve the same requests, with lengths from Azure's log, at a rate that one replica holds. The
fleet also serves them 16 times as fast. The release comes from this repository's history. Each run
has a process of its own, and the times are its CPU time inside `simulate`.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "aeba5ca"
REPLICAS = 16
RATE = 1.5  # Requests a second.


def serve(data: str, requests: int, rate: float, replicas: int) -> dict[str, float]:
    """Simulate with whichever copy of the package this process imports."""
    from opperf_ml import StepModel, simulate

    config = Path(data) / "steps/configs/Qwen3-32B.json"
    step = StepModel(config, "ascend-910b3", tp=4, engine="vllm")
    log = pd.read_csv(Path(data) / "traces/azure_conv.csv")
    arrivals = pd.DataFrame(
        {
            "arrival_s": np.random.default_rng(0).exponential(1 / rate, requests).cumsum(),
            "input_tokens": np.resize(log.ContextTokens, requests),
            "output_tokens": np.resize(log.GeneratedTokens, requests),
        }
    )
    fleet = {"replicas": replicas} if replicas > 1 else {}
    mib_before = peak_mib()
    started_s = time.process_time()
    simulate(step, arrivals=arrivals, **fleet)
    return {"seconds": time.process_time() - started_s, "added_mib": peak_mib() - mib_before}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_process(checkout: Path, home: str, *load: float) -> dict[str, float]:
    from public_data import data_folder  # It imports modules that the release lacks.

    environment = os.environ | {"PYTHONPATH": str(checkout), "OPPERF_ML_HOME": home}
    command = [sys.executable, __file__, "--serve", json.dumps([str(data_folder()), *load])]
    return json.loads(subprocess.check_output(command, env=environment))


def unpack_release(folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE, "opperf_ml", "models"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def main(requests: int) -> None:
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as home:
        unpack_release(Path(release))
        released_s = in_a_process(Path(release), home, requests, RATE, 1)["seconds"]
        print(f"{RELEASE}, {requests:,} requests on one replica: {released_s:.1f} s")
        loads = [(requests, RATE), (requests, REPLICAS * RATE), (requests // 4, REPLICAS * RATE)]
        for count, rate in loads:
            run = in_a_process(ROOT, home, count, rate, REPLICAS)
            print(
                f"{count:,} requests on {REPLICAS} replicas at {rate:g} a second:"
                f" {run['seconds']:.1f} s, {run['seconds'] / released_s:.2f} of the release's time,"
                f" and {run['added_mib']:.0f} MiB more memory"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--serve"]:
        print(json.dumps(serve(*json.loads(sys.argv[2]))))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
