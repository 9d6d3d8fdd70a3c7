"""Fleets for the tests of written launch lines: made by hand, or drawn from a seed."""

import random
import shlex
import subprocess
from dataclasses import dataclass, replace
from typing import NamedTuple

from opperf_ml.core.errors import OpperfError
from opperf_ml.hardware import find_profile
from opperf_ml.llm import commands
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.limits import NO_LIMITS
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import DENSE, HYBRID, LATENT, MOE, SPARSE

_LONG = {"max_position_embeddings": 1_048_576}
_MTP = {"num_nextn_predict_layers": 1}
_INT8 = {"num_bits": 8, "type": "int"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel"},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
MODELS = {
    "dense": DENSE | _LONG,
    "half": DENSE | _LONG | {"torch_dtype": "float16"},
    "compressed": DENSE | _LONG | {"quantization_config": COMPRESSED},
    "moe": MOE | _LONG,
    "blocks": MOE | _LONG | {"quantization_config": FP8_BLOCKS},
    "latent": LATENT | _LONG | _MTP | {"model_type": "deepseek_v3", "num_key_value_heads": 16},
    "sparse": SPARSE | _LONG | _MTP | {"model_type": "deepseek_v32", "num_key_value_heads": 16},
    "hybrid": HYBRID | _LONG | {"model_type": "qwen3_next"},
}
CHIPS = ("A3-752T", "ascend-910b2", "ascend-310p3", "h100-sxm")


@dataclass(frozen=True)
class Fleet:
    config: dict
    servers: commands.PoolLaunch
    prefill: commands.PoolLaunch | None = None

    def lines(self, model="/models/m"):
        return commands.launch_lines(model, self.config, self.servers, self.prefill)

    def pool_of(self, role):
        return self.prefill if role == "prefill" else self.servers


class Started(NamedTuple):
    """What a shell hands to the program."""

    environment: dict[str, str]
    arguments: list[str]


def pool(
    config,
    chip="A3-752T",
    role="whole",
    *,
    servers=1,
    max_requests=44,
    max_batch_tokens=8192,
    max_request_tokens=8000,
    memory_share=0.9,
    limits=NO_LIMITS,
    **keywords,
):
    """A pool as a plan makes one: with the options that its launch line will carry."""
    hardware = find_profile(chip)
    options = DeploymentOptions(**{"engine": "vllm", **keywords})
    launched = commands.launch_options(config, hardware, options, max_requests, role)
    deployment = Deployment.of(config, hardware, replace(options, **launched), limits)
    return commands.PoolLaunch(
        deployment,
        replicas=servers * deployment.dp,
        max_batch_tokens=max_batch_tokens,
        max_requests=max_requests,
        max_request_tokens=max_request_tokens,
        memory_share=memory_share,
    )


def fleet(model, chip="A3-752T", prefill=None, **keywords):
    """`prefill` holds what differs in the prefill pool, if there is one."""
    config = read_config(model)
    if prefill is None:
        return Fleet(config, pool(config, chip, **keywords))
    return Fleet(
        config,
        servers=pool(config, chip, "decode", **keywords),
        prefill=pool(config, chip, "prefill", **(keywords | prefill)),
    )


def drawn_fleet(seed, models=tuple(MODELS), chips=CHIPS):
    """The first fleet from the seed that can be priced, and that the engine would not refuse."""
    rng = random.Random(seed)
    model = MODELS[rng.choice(models)]
    chip = rng.choice(chips)
    for _ in range(1000):
        prefill = _drawn_pool(rng) if rng.random() < 0.3 else None
        try:
            drawn = fleet(model, chip, prefill, **_drawn_types(rng), **_drawn_pool(rng))
        except OpperfError:
            continue
        if not _is_refused(drawn):
            return drawn
    raise AssertionError(f"seed {seed} draws no fleet")


def started(line, variables=()):
    """Let a real shell take the line, with a `vllm` that only tells what it was given."""
    reporter = r"""vllm() { env -0; printf '%s\0' '' "$@"; }"""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in dict(variables).items()]
    script = "\n".join([reporter, *assignments, line])
    process = subprocess.run(["bash", "-c", script], env={}, capture_output=True, text=True)
    if process.returncode:
        raise ChildProcessError(process.stderr)
    settings, _, arguments = process.stdout.partition("\0\0")
    environment = dict(setting.split("=", 1) for setting in settings.split("\0"))
    for name in ("PWD", "SHLVL", "_"):
        environment.pop(name, None)
    return Started(environment, arguments.split("\0")[:-1])


def _is_refused(drawn):
    decode = drawn.servers.deployment
    if not drawn.prefill:
        return commands.refusal_of(decode)
    prefill = drawn.prefill.deployment
    return (
        commands.refusal_of(decode)
        or commands.refusal_of(prefill)
        or commands.handoff_refusal_of(prefill, decode)
    )


def _drawn_types(rng):
    speculative_tokens = rng.choice((0, 0, 0, 1, 2, 3))
    return {
        "dtype": rng.choice((None, None, None, "fp16", "w8a8", "fp8")),
        "kv_dtype": rng.choice((None, None, None, "fp8", "int8")),
        "speculative_tokens": speculative_tokens,
        "draft": rng.choice((None, "none")) if speculative_tokens else None,
    }


def _drawn_pool(rng):
    tp = rng.choice((1, 2, 4, 8, 16))
    dp = rng.choice((1, 1, 2, 4, 16))
    pp = rng.choice((1, 1, 1, 2, 3))
    return {
        "tp": tp,
        "dp": dp,
        "ep": rng.choice((1, tp * dp, tp * dp)),
        "pp": pp,
        "pp_layers": rng.choice((None, (7, 5))) if pp == 2 else None,
        "dcp": rng.choice((1, 1, 1, 2)),
        "graph_mode": rng.choice((None, None, None, "none", "piecewise", "full_decode_only")),
        "servers": rng.choice((1, 1, 2, 3)),
        "max_requests": rng.choice((rng.randint(1, 64), rng.randint(65, 1000))),
        "max_batch_tokens": rng.choice((200, 1000, 2048, 8192, 16384)),
        "max_request_tokens": rng.choice((777, 8000, 131_072, 1_048_576)),
        "memory_share": rng.choice((0.8, 0.9, 0.925)),
    }
