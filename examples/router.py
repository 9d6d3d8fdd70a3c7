"""A router that sends each request to the replica where it does the least harm.

    python examples/router.py

Call `route` when a request arrives, `on_token` for each token that streams back, and `on_end` when
the stream closes, for whatever reason. Run as a script, it is told of a few made-up requests.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from opperf_ml import Forecast, ReplicaModel, StepModel

CONFIG = Path(__file__).parent / "small-model"
ANSWER_TOKENS = 256  # The mean length of an answer.


@dataclass(eq=False)
class Stream:
    """A request that has been sent to a replica, and what has come back."""

    replica: str
    prompt_tokens: int
    sent_us: float
    forecast: Forecast
    tokens: int = 0
    first_token_us: float = 0.0
    last_token_us: float = 0.0


def risk(slack_us: float, gain_us: float) -> float:
    """The chance that an answer ends before it has made up the time that it is behind."""
    return 1 - math.exp(min(slack_us, 0.0) / gain_us)


class Router:
    def __init__(self, models: dict[str, ReplicaModel], ttft_us: float, tpot_us: float) -> None:
        self.models = models
        self.ttft_target_us = ttft_us
        self.tpot_target_us = tpot_us
        self.streams: dict[str, list[Stream]] = {replica: [] for replica in models}
        self.prompt_ended_us = dict.fromkeys(models, 0.0)

    def route(self, prompt_tokens: int, now_us: float) -> Stream:
        choices = [
            Stream(replica, prompt_tokens, now_us, self.forecast(replica, prompt_tokens, now_us))
            for replica in self.models
        ]
        stream = min(choices, key=self.harm)
        self.streams[stream.replica].append(stream)
        return stream

    def forecast(self, replica: str, prompt_tokens: int, now_us: float) -> Forecast:
        decoding = [stream for stream in self.streams[replica] if stream.tokens]
        waiting = [stream for stream in self.streams[replica] if not stream.tokens]
        # The oldest prompt began when it was sent, or when the one before it ended.
        began_us = max(waiting[0].sent_us, self.prompt_ended_us[replica]) if waiting else now_us
        return self.models[replica].forecast(
            prompt_tokens,
            running=[(1, stream.prompt_tokens + stream.tokens - 1) for stream in decoding],
            waiting=[stream.prompt_tokens for stream in waiting],
            elapsed_us=now_us - began_us,
        )

    def harm(self, new: Stream) -> float:
        """Its TTFT as a share of the target, plus the requests that it is expected to make late."""
        forecast = new.forecast
        harm = forecast.ttft_us / self.ttft_target_us
        # What a request gains on its target over an answer of the mean length.
        gain_us = max(ANSWER_TOKENS * (self.tpot_target_us - forecast.tpot_us), 1.0)
        for stream in self.streams[new.replica]:
            due_us = stream.first_token_us + stream.tokens * self.tpot_target_us
            slack_us = due_us - new.sent_us if stream.tokens else 0.0
            harm += risk(slack_us - forecast.delay_us, gain_us) - risk(slack_us, gain_us)
        return harm

    def on_token(self, stream: Stream, now_us: float) -> None:
        stream.tokens += 1
        stream.last_token_us = now_us
        if stream.tokens == 1:
            stream.first_token_us = now_us
            self.prompt_ended_us[stream.replica] = now_us
            self.models[stream.replica].observe(stream.forecast, ttft_us=now_us - stream.sent_us)

    def on_end(self, stream: Stream) -> None:
        self.streams[stream.replica].remove(stream)
        decoding_us = stream.last_token_us - stream.first_token_us
        if decoding_us > 0:
            tpot_us = decoding_us / (stream.tokens - 1)
            self.models[stream.replica].observe(stream.forecast, tpot_us=tpot_us)


def main() -> None:
    step = StepModel(CONFIG, "ascend-910b2", engine="vllm")
    router = Router({name: ReplicaModel(step) for name in "AB"}, ttft_us=2e6, tpot_us=20_000)

    def send(prompt_tokens: int, now_ms: float) -> Stream:
        stream = router.route(prompt_tokens, 1000 * now_ms)
        ttft_ms = stream.forecast.ttft_us / 1000
        print(f"{prompt_tokens:>6,} tokens go to {stream.replica}, for a TTFT of {ttft_ms:.0f} ms")
        return stream

    chat = send(300, now_ms=0)
    router.on_token(chat, now_us=45_000)
    send(20_000, now_ms=46)  # It would hold the chat up.
    send(300, now_ms=47)  # These two would wait for the long prompt.
    send(300, now_ms=48)
    router.on_end(chat)


if __name__ == "__main__":
    main()
