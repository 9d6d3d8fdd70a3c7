"""A worker that makes its times up, for testing what the sampler does with them."""

import json
import os
import time
from pathlib import Path

from opperf_ml.measure.device import protocol

GIB = 2**30
PACKAGE = [str(Path(protocol.__file__).parents[2])]


def sizes(shape):
    return [shape.get(name, 4096) for name in "mnk"]


def matches(shape, fields):
    return any(shape[name] == value for name, value in fields.items())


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
        self.requests = 0
        protocol.serve(lambda: lambda request: getattr(self, request["do"])(request, self.settings))

    def open(self, request, settings):
        self.device = "npu:0" if request["device"] == "auto" else request["device"]
        if (self.folder / f"{self.device} is gone").exists():
            return protocol.failure(protocol.ERROR, "no such device")
        chip = settings.get("chips", {}).get(self.device, "Ascend910B2")
        room = {"memory_bytes": 64 * GIB, "free_bytes": 60 * GIB, "cache_bytes": 192 * 2**20, "cores": 24}
        software = {"cann": settings.get("cann", "8.5.1")}
        return {"kind": "npu", "device": self.device, "chip": chip, "software": software, **room}

    def screen(self, request, settings):
        shapes = request["shapes"]
        memory = [2 * (m * k + n * k + m * n) for m, n, k in map(sizes, shapes)]
        return {"objections": ["no such type" * (s["dtype"] == "fp8") for s in shapes], "memory_bytes": memory}

    def measure(self, request, settings):
        shapes = [job["shape"] for job in request["jobs"]]
        with (self.folder / "journal").open("a") as journal:
            print(json.dumps({"pid": os.getpid(), "device": self.device, "shapes": shapes}), file=journal)
        self.requests += 1
        time.sleep(settings.get("seconds", 0))
        if settings.get("vanishes", {}).get(self.device) == self.requests:
            (self.folder / f"{self.device} is gone").touch()
            os._exit(3)
        working = self.requests <= settings.get("works_for", {}).get(self.device, 10**9)
        if not working or any(matches(shape, settings.get("failing", {})) for shape in shapes):
            return protocol.failure(settings.get("kind", protocol.OUT_OF_MEMORY), "as scripted")
        return {"timings": [self.timing(shape, settings) for shape in shapes]}

    def timing(self, shape, settings):
        m, n, k = sizes(shape)
        latency_us = 5 + max(2 * m * n * k / 250e6, 2 * n * k / 1.2e6)
        latency_us *= 1e-9 if matches(shape, settings.get("impossible", {})) else settings.get("slowdown", 1)
        return {"latency_us": latency_us, "spread": 0.01, "repeats": 10, "details": {}}


def run_command(folder, words, file_size_limit=None):
    """The command with scripted workers, as the body of a process that a test can kill."""
    import resource
    import signal
    import sys
    from functools import partial

    from opperf_ml import cli
    from opperf_ml.measure import grid
    from opperf_ml.measure.run import worker

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for what it runs in the background.
    worker.ENTRY = Script(folder).entry
    grid.candidates = partial(grid.candidates, draws=1500)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    with (Path(folder) / f"stderr-{os.getpid()}").open("w") as sys.stderr:
        status = cli.main([str(word) for word in words])
    os._exit(status)
