"""A worker that makes its times up, for testing what the sampler does with them.

The worker imports this module too, so it imports little at the top.
"""

import json
import math
import os
import random
import time
from pathlib import Path

from opperf_ml.measure.device import protocol

MIB = 2**20
GIB = 2**30
PACKAGE_PATH = [str(Path(protocol.__file__).parents[2])]
SMALL_GRID_DRAWS = 1500
SLOW_FACTOR = 1.4


def gemm_sizes(shape):
    """Any op's shape as the m, n and k of a product that is no faster than the op could be."""
    if "q_len" in shape:
        queries = shape["batch"] * shape["q_len"] * shape["heads"]
        return queries, 2 * shape["kv_len"], shape["head_dim"]
    m = shape.get("m", shape.get("tokens", 4096))
    n = shape.get("n", shape.get("hidden", 4096))
    return m, n, shape.get("k", 4096)


def true_us(shape):
    """The time that the made-up device takes, before any noise or slowdown."""
    m, n, k = gemm_sizes(shape)
    return 5 + max(2 * m * n * k / 250e6, 2 * n * k / 1.2e6)


def matches(shape, fields):
    return any(shape.get(name) == value for name, value in fields.items())


class Script:
    """A test's side of the scripted workers. The two sides talk through files in one folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.journal_path = self.folder / "journal"
        self.journal_path.touch()

    @property
    def entry(self):
        """The worker's program. A bare package in place of opperf_ml's spares it loading Numba."""
        statements = [
            "import sys, types",
            "sys.path[:] = sys.argv[1:]",
            "sys.modules['opperf_ml'] = types.ModuleType('')",
            f"sys.modules['opperf_ml'].__path__ = {PACKAGE_PATH!r}",
            f"from {__name__} import serve",
            f"serve({str(self.folder)!r})",
        ]
        return "; ".join(statements)

    def set(self, **settings):
        """Replace the settings that the workers follow.

        Keyword Args:
            chips: By device, the chip that it reports.
            cann, identity, variants: What every device reports as these.
            refused, failing, impossible: Field values. A shape that has any of them is objected
                to, fails, or is faster than the chip's peak.
            kind: The kind of the failures.
            works_for: By device, how many requests work before all fail.
            vanishes: By device, the request at which it is lost for good.
            seconds: How long each request takes.
            slowdown, noise: A factor on every time, and the spread of a random one.
            slow_requests: The start and end of a range of requests that are slow.
        """
        (self.folder / "settings").write_text(json.dumps(settings))

    @property
    def settings(self):
        path = self.folder / "settings"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def journal(self):
        """Every request to measure, as it arrived."""
        return [json.loads(line) for line in self.journal_path.read_text().splitlines()]

    def loss_marker(self, device):
        """While this file exists, the device cannot be opened."""
        return self.folder / f"{device} is gone"


class ScriptedDevice:
    """The worker's side. Each request names one of the methods."""

    def __init__(self, folder):
        self.script = Script(folder)
        self.requests = 0
        self.random = random.Random(0)

    def __call__(self, request):
        return getattr(self, request["do"])(request, self.script.settings)

    def open(self, request, settings):
        self.device = "npu:0" if request["device"] == "auto" else request["device"]
        if self.script.loss_marker(self.device).exists():
            return protocol.failure(protocol.ERROR, "no such device")
        return {
            "kind": "npu",
            "device": self.device,
            "chip": settings.get("chips", {}).get(self.device, "Ascend910B2"),
            "software": {"cann": settings.get("cann", "8.5.1")},
            "memory_bytes": 64 * GIB,
            "free_bytes": 60 * GIB,
            "cache_bytes": 192 * MIB,
            "cores": 24,
            "identity": settings.get("identity", self.device),
            "variants": settings.get("variants", {}),
        }

    def screen(self, request, settings):
        shapes = request["shapes"]
        refused = settings.get("refused", {"dtype": "fp8"})
        return {
            "objections": ["no such type" if matches(shape, refused) else "" for shape in shapes],
            "undocumented": [
                "head_dim 64" if shape.get("head_dim") == 64 else "" for shape in shapes
            ],
            "memory_bytes": [2 * (m * k + n * k + m * n) for m, n, k in map(gemm_sizes, shapes)],
        }

    def measure(self, request, settings):
        shapes = [job["shape"] for job in request["jobs"]]
        entry = {"pid": os.getpid(), "device": self.device, "shapes": shapes}
        with self.script.journal_path.open("a") as journal:
            print(json.dumps(entry), file=journal)
        self.requests += 1
        time.sleep(settings.get("seconds", 0))
        if settings.get("vanishes", {}).get(self.device) == self.requests:
            self.script.loss_marker(self.device).touch()
            os._exit(3)
        is_worn_out = self.requests > settings.get("works_for", {}).get(self.device, math.inf)
        if is_worn_out or any(matches(shape, settings.get("failing", {})) for shape in shapes):
            return protocol.failure(settings.get("kind", protocol.OUT_OF_MEMORY), "as scripted")
        return {"timings": [self._timing(shape, settings) for shape in shapes]}

    def _timing(self, shape, settings):
        latency_us = true_us(shape) * settings.get("slowdown", 1)
        if matches(shape, settings.get("impossible", {})):
            latency_us *= 1e-9
        if self.requests in range(*settings.get("slow_requests", (0, 0))):
            latency_us *= SLOW_FACTOR
        latency_us *= self.random.lognormvariate(0, settings.get("noise", 0))
        return {"latency_us": latency_us, "spread": 0.01, "repeats": 10, "details": {}}


def serve(folder):
    protocol.serve(lambda: ScriptedDevice(folder))


def stored_rows(home, op="gemm"):
    """The scripted chip's measurements in a home."""
    return _store(home).measurements("ascend-910b2", op)


def stored_failures(home, op="gemm"):
    return _store(home).failures("ascend-910b2", op)


def _store(home):
    from opperf_ml.data.store import Store

    return Store(home / "measurements.sqlite")


def run_command(folder, words, file_size_limit=None):
    """Run the command with scripted workers, as the body of a process that a test can kill."""
    import resource
    import signal
    import sys
    from functools import partial

    from opperf_ml import cli
    from opperf_ml.measure.run import worker
    from opperf_ml.sampling import grid

    # A shell ignores Ctrl-C for what it runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker.ENTRY = Script(folder).entry
    grid.candidates = partial(grid.candidates, draws=SMALL_GRID_DRAWS)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    with (Path(folder) / f"stderr-{os.getpid()}").open("w") as sys.stderr:
        status = cli.main([str(word) for word in words])
    os._exit(status)
