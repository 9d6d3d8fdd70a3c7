"""A worker that makes its times up, for testing what the sampler does with them."""

import json
import os
import random
import time
from pathlib import Path

from opperf_ml.measure.device import protocol

GIB = 2**30
PACKAGE = [str(Path(protocol.__file__).parents[2])]


def sizes(shape):
    """Any op's shape, as a product that is no faster than it could be."""
    if "q_len" in shape:
        return [
            shape["batch"] * shape["q_len"] * shape["heads"],
            2 * shape["kv_len"],
            shape["head_dim"],
        ]
    return [
        shape.get("m", shape.get("tokens", 4096)),
        shape.get("n", shape.get("hidden", 4096)),
        shape.get("k", 4096),
    ]


def matches(shape, fields):
    return any(shape.get(name) == value for name, value in fields.items())


class Script:
    def __init__(self, folder):
        self.folder = Path(folder)
        # A bare package in place of opperf_ml's own spares each worker the import of Numba.
        bare = f"sys.modules['opperf_ml'] = types.ModuleType(''); sys.modules['opperf_ml'].__path__ = {PACKAGE!r}"
        serve = f"from {__name__} import Script; Script({str(folder)!r}).serve()"
        self.entry = f"import sys, types; sys.path[:] = sys.argv[1:]; {bare}; {serve}"
        (self.folder / "journal").touch()

    def set(self, **settings):
        (self.folder / "settings").write_text(json.dumps(settings))

    @property
    def settings(self):
        path = self.folder / "settings"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def journal(self):
        """Every request to measure, as it arrived."""
        return [json.loads(line) for line in (self.folder / "journal").read_text().splitlines()]

    def serve(self):
        self.requests, self.random = 0, random.Random(0)
        protocol.serve(lambda: lambda request: getattr(self, request["do"])(request, self.settings))

    def open(self, request, settings):
        self.device = "npu:0" if request["device"] == "auto" else request["device"]
        if (self.folder / f"{self.device} is gone").exists():
            return protocol.failure(protocol.ERROR, "no such device")
        chip = settings.get("chips", {}).get(self.device, "Ascend910B2")
        room = {
            "memory_bytes": 64 * GIB,
            "free_bytes": 60 * GIB,
            "cache_bytes": 192 * 2**20,
            "cores": 24,
        }
        software = {"cann": settings.get("cann", "8.5.1")}
        own = {
            "identity": settings.get("identity", self.device),
            "variants": settings.get("variants", {}),
        }
        return {
            "kind": "npu",
            "device": self.device,
            "chip": chip,
            "software": software,
            **room,
            **own,
        }

    def screen(self, request, settings):
        shapes = request["shapes"]
        memory = [2 * (m * k + n * k + m * n) for m, n, k in map(sizes, shapes)]
        objections = [
            "no such type" if matches(s, settings.get("refused", {"dtype": "fp8"})) else ""
            for s in shapes
        ]
        undocumented = ["head_dim 64" if s.get("head_dim") == 64 else "" for s in shapes]
        return {"objections": objections, "undocumented": undocumented, "memory_bytes": memory}

    def measure(self, request, settings):
        shapes = [job["shape"] for job in request["jobs"]]
        with (self.folder / "journal").open("a") as journal:
            print(
                json.dumps({"pid": os.getpid(), "device": self.device, "shapes": shapes}),
                file=journal,
            )
        self.requests += 1
        time.sleep(settings.get("seconds", 0))
        if settings.get("vanishes", {}).get(self.device) == self.requests:
            (self.folder / f"{self.device} is gone").touch()
            os._exit(3)
        working = self.requests <= settings.get("works_for", {}).get(self.device, 10**9)
        if not working or any(matches(shape, settings.get("failing", {})) for shape in shapes):
            return protocol.failure(settings.get("kind", protocol.OUT_OF_MEMORY), "as scripted")
        return {"timings": [self.timing(shape, settings) for shape in shapes]}

    def true_us(self, shape):
        m, n, k = sizes(shape)
        return 5 + max(2 * m * n * k / 250e6, 2 * n * k / 1.2e6)

    def timing(self, shape, settings):
        latency_us = self.true_us(shape)
        latency_us *= (
            1e-9 if matches(shape, settings.get("impossible", {})) else settings.get("slowdown", 1)
        )
        first, last = settings.get("slow_requests", (0, 0))
        latency_us *= (1.4 if first <= self.requests < last else 1) * self.random.lognormvariate(
            0, settings.get("noise", 0)
        )
        return {"latency_us": latency_us, "spread": 0.01, "repeats": 10, "details": {}}


def run_command(folder, words, file_size_limit=None):
    """The command with scripted workers, as the body of a process that a test can kill."""
    import resource
    import signal
    import sys
    from functools import partial

    from opperf_ml import cli
    from opperf_ml.measure.run import worker
    from opperf_ml.sampling import grid

    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A shell ignores it for what it runs in the background.
    worker.ENTRY = Script(folder).entry
    grid.candidates = partial(grid.candidates, draws=1500)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    with (Path(folder) / f"stderr-{os.getpid()}").open("w") as sys.stderr:
        status = cli.main([str(word) for word in words])
    os._exit(status)
