"""What a request waits for outside the steps: the server's front end, and the copy of its cache."""

from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.serving_fit import serving_fit
from opperf_ml.step.step_model import StepModel


class Delay(NamedTuple):
    """A wait with a part for the request, and a part for each token of its prompt.

    A replica works on the tokens of one request at a time, so a burst queues for that part.
    """

    request_us: float = 0.0
    token_us: float = 0.0


NO_DELAY = Delay()
_USUAL_HOSTS = assumed("nvidia", "A chip with no published runs has an x86 host, as a GPU does.")


def front_end_delay(step: StepModel) -> Delay:
    """From a request's arrival until the scheduler has it. With no engine, there is none.

    It covers parsing, tokenizing, passing the request between processes, and streaming its first
    token. That is the host's work, so every engine shares it, and it goes by the chip's vendor.
    A fit to the server's own runs corrects it.
    """
    usual = _usual_front_end(step)
    fit = step._correction.run_fit
    if not fit:
        return usual
    return Delay(
        request_us=fit.front_end_gain * usual.request_us + fit.front_end_us,
        token_us=fit.front_end_gain * usual.token_us,
    )


def _usual_front_end(step: StepModel) -> Delay:
    if not step.engine:
        return NO_DELAY
    front_ends = serving_fit().front_ends
    vendor = step._deployment.hardware.vendor
    return Delay(**front_ends.get(vendor, front_ends[_USUAL_HOSTS]))


def hand_over_delay(prefill: StepModel, decode: StepModel) -> Delay:
    """From the end of a prompt until a decode replica has its cache.

    Each device sends or receives its own part over the network, so the side with the larger parts
    sets the time. With an engine, the router and the two servers also exchange messages, and each
    looks for the copy's end only between its steps.
    """
    sides = [(step.memory(), step._deployment.hardware.chip()) for step in (prefill, decode)]
    rate = min(chip.network_rate for _, chip in sides)
    state_bytes = max(memory.state_bytes_per_request for memory, _ in sides)
    token_bytes = max(memory.kv_bytes_per_token for memory, _ in sides)
    messages_us = serving_fit().hand_over_us if decode.engine else 0.0
    return Delay(request_us=messages_us + state_bytes / rate, token_us=token_bytes / rate)


class DelayQueue:
    """One replica's queue for a delay."""

    def __init__(self, delay: Delay, slowdown: float = 1.0) -> None:
        self._request_us = slowdown * delay.request_us
        self._token_us = slowdown * delay.token_us
        self._free_us = 0.0

    def done_us(self, now_us: float, tokens: int) -> float:
        """Queue a request, and return when it is through."""
        self._free_us = max(self._free_us, now_us) + self._token_us * tokens
        return self._free_us + self._request_us
