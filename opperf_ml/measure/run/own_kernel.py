"""Measuring an op that a user defined: any measurer does, once its jobs name the user's kernel."""

from dataclasses import asdict, replace

from opperf_ml.core.errors import UsageError
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.kernel_file import KernelFile
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.measure.run.worker import Measurer, WorkerLost, failure_text
from opperf_ml.ops import Family, Shape
from opperf_ml.ops.defined.family import DefinedFamily

_LEAST_LOAD_LIMIT_S = 30.0  # The file may import a compiler, however quick its shapes are.


def check_kernel_suits(family: Family, options: MeasuringOptions) -> None:
    """An op that a user defined needs that user's kernel, and a built-in one takes none."""
    if not isinstance(family, DefinedFamily):
        if options.kernel:
            raise UsageError("`kernel=` goes with an op of your own; see `opperf-ml define`")
        return
    if not options.kernel:
        raise UsageError(
            f"measuring {family.name} needs `kernel=`, as in kernels.py:make. A table or stored"
            " rows need `hardware=` instead"
        )
    if options.model is not None:
        raise UsageError(f"no model runs {family.name}; list its shapes with `shapes=` instead")
    dtypes = family.domain.definition.dtypes
    if options.dtype and options.dtype not in dtypes:
        listing = ", ".join(dtypes) or "no dtype"
        raise UsageError(f"`dtype=` is {options.dtype}, but {family.name} lists {listing}")


class KernelMeasurer:
    """A `Measurer` that has an open one time a user's kernel."""

    def __init__(
        self, measurer: Measurer, family: DefinedFamily, kernel: KernelFile, timeout_s: float
    ) -> None:
        self.label = measurer.label
        self.info = replace(measurer.info, variants={family.name: {"kernel": kernel.version}})
        self._measurer = measurer
        self._family = family
        self._kernel = kernel
        self._load_limit_s = max(timeout_s, _LEAST_LOAD_LIMIT_S)

    def open(self) -> None:
        self._measurer.open()

    def request(self, message: Message, timeout_s: float) -> Message:
        if message["do"] == "screen":
            return self._screen(message["shapes"])
        self._load()
        jobs = [job | {"kernel": asdict(self._kernel)} for job in message["jobs"]]
        return self._measurer.request(message | {"jobs": jobs}, timeout_s)

    def restart(self) -> None:
        self._measurer.restart()

    def close(self) -> None:
        self._measurer.close()

    def _load(self) -> None:
        """Have the worker, which may be a new one, import the file. No shape is blamed for that."""
        request = {"do": "load", "kernel": asdict(self._kernel)}
        reply = self._measurer.request(request, self._load_limit_s)
        if "failure" in reply:
            raise WorkerLost(f"{self.label} cannot load {self._kernel} ({failure_text(reply)})")

    def _screen(self, shapes: list[Shape]) -> Message:
        """Answer from the definition. Its bytes are all that we know of a shape's memory."""
        codes = self._family.encode(shapes)
        _, moved_bytes, *_ = self._family.stated.run(codes)
        is_allowed = self._family.domain.meets_constraints(codes)
        return {
            "objections": ["" if allowed else "it breaks a constraint" for allowed in is_allowed],
            "memory_bytes": moved_bytes.clip(1).tolist(),
        }
