"""What `simulate` returns."""

from dataclasses import dataclass, field

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.plots.paths import picture_path
from opperf_ml.simulation.metrics import Figures


@dataclass(frozen=True)
class Simulation(Figures):
    """The `Figures` of a run, with their interval, its totals and each request's times.

    Attributes:
        mean_ttft_us: The mean TTFT.
        median_ttft_us: The median TTFT.
        p99_ttft_us: The TTFT that 99% of the requests are within.
        mean_tpot_us: The mean TPOT.
        median_tpot_us: The median TPOT.
        p99_tpot_us: The TPOT that 99% of the requests are within.
        output_tokens_per_s: Tokens generated a second, from the first arrival to the last token.
        requests_per_s: Requests finished a second, over the same time.
        input_tokens_per_s: Prompt tokens served a second, cached or not, over the same time.
        fast: The figures at the fast end of their 90% interval.
        slow: The figures at the slow end.
        unmeasured_share: The share of the steps' time that rests on no measurement on this chip.
        late_share: The share of the steps that took longer than `target_ms`; 0 without one.
        requests: How many requests were served.
        steps: How many steps that took. Replicas that step together count once.
        preemptions: How many times a request gave up its cache to make room for others.
        duration_us: The time from the first arrival to the last token.
        replicas: The replicas that the figures are of, in both pools.
        devices: Their devices.
        hit_share: The share of the prompts' tokens that were found in the prefix cache.
        mean_kv_share: The mean share of a busy replica's KV cache that running requests hold. With
            a prefill pool, it is the decode side's.
        peak_kv_share: The greatest such share that was seen.
        failed_requests: How many requests of the log had failed, and so were left out.
        warmup_requests: How many of the first requests are left out of the latencies.
        decode_only: Whether prompts arrived cached. TTFT is then only the wait for a place.
        highest_rate: The most requests a second of this traffic that could be held for long. It is
            None for a closed loop.
        overloaded: Whether requests arrive faster than that. The latencies then say little, since
            they grow with the length of the run.
        warnings: In words, each way in which the answer is not what it seems.
        per_request: Arrays with an entry for each request, in the order of arrival: `arrival_us`,
            `ttft_us`, `tpot_us` (NaN for an answer of one token), `latency_us`, `input_tokens`,
            `output_tokens`, `cached_tokens`, `replica` and `preemptions`. A run with targets adds
            `ttft_target_us` and `tpot_target_us`, which are NaN where a request has none.
            `pandas.DataFrame` takes it as it is.
    """

    fast: Figures
    slow: Figures
    unmeasured_share: float
    late_share: float
    requests: int
    steps: int
    preemptions: int
    duration_us: float
    replicas: int
    devices: int
    hit_share: float
    mean_kv_share: float
    peak_kv_share: float
    failed_requests: int
    warmup_requests: int
    decode_only: bool
    highest_rate: float | None
    overloaded: bool
    warnings: tuple[str, ...]
    per_request: dict[str, np.ndarray] = field(repr=False, compare=False)

    def good_share(self, *, ttft_ms: float | None = None, tpot_ms: float | None = None) -> float:
        """Find the share of the requests that meet every given target, as goodput counts them.

        With no arguments, each request is held to the targets that it was simulated with.

        Args:
            ttft_ms: The most that a request may wait for its first token.
            tpot_ms: The most that its later tokens may take on average.

        Returns:
            The share of the requests after any warm-up, from 0 to 1.
        """
        is_late = np.zeros(self.requests, bool)
        if ttft_ms is None and tpot_ms is None:
            if "ttft_target_us" not in self.per_request:
                raise UsageError("give a target: `ttft_ms=`, `tpot_ms=` or both")
            is_late |= self.per_request["ttft_us"] > self.per_request["ttft_target_us"]
            is_late |= self.per_request["tpot_us"] > self.per_request["tpot_target_us"]
        if ttft_ms is not None:
            is_late |= self.per_request["ttft_us"] > 1000 * arguments.positive("ttft_ms", ttft_ms)
        if tpot_ms is not None:
            is_late |= self.per_request["tpot_us"] > 1000 * arguments.positive("tpot_ms", tpot_ms)
        return float(np.mean(~is_late[self.warmup_requests :]))

    def save_requests(self, path: PathOrName) -> None:
        """Write `per_request` as a table, with a row for each request.

        Args:
            path: A CSV or Parquet file. An answer of one token has an empty `tpot_us` in it.
        """
        # Imported here, because prediction alone imports no file writers.
        from opperf_ml.data.tables.write import write_columns

        columns = [(name, _nan_as_empty(values)) for name, values in self.per_request.items()]
        write_columns(arguments.path("path", path), columns)

    def plot(
        self, path: PathOrName, *, ttft_ms: float | None = None, tpot_ms: float | None = None
    ) -> None:
        """Draw each request's TTFT and TPOT against its arrival, and their distributions.

        It needs the `train` extra. A latency that does not apply to the run is left out.

        Args:
            path: A PNG, SVG or PDF file.
            ttft_ms: A target for TTFT, which is drawn as a line.
            tpot_ms: Likewise for TPOT.
        """
        picture = picture_path("path", path)
        from opperf_ml.plots.requests import Latency, draw_requests  # It needs matplotlib.

        ttft = Latency("TTFT", self.per_request["ttft_us"], _target("ttft_ms", ttft_ms))
        tpot = Latency("TPOT", self.per_request["tpot_us"], _target("tpot_ms", tpot_ms))
        latencies = [] if self.decode_only else [ttft]
        if self.mean_tpot_us:
            latencies.append(tpot)
        if not latencies:
            raise UsageError("no request after the warm-up has a TTFT or a TPOT to draw")
        title = f"{counted(self.requests, 'request')} on {counted(self.replicas, 'replica')}"
        if self.overloaded:
            title += ", overloaded"
        arrival_us = self.per_request["arrival_us"]
        draw_requests(arrival_us, latencies, self.warmup_requests, title, picture)


def _nan_as_empty(values: np.ndarray) -> np.ndarray:
    is_nan = np.isnan(values)
    if not is_nan.any():
        return values
    cells = values.astype(object)
    cells[is_nan] = None
    return cells


def _target(keyword: str, target_ms: float | None) -> float | None:
    return None if target_ms is None else arguments.positive(keyword, target_ms)
