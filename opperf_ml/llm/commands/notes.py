"""What a user has to do or know beside running the lines, in whole sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from opperf_ml.llm.backends.launcher import Command, Launch, Launcher, Role
from opperf_ml.llm.commands.pool import PoolLaunch
from opperf_ml.llm.commands.refusals import memory_refusal_of
from opperf_ml.llm.commands.shell import placeholders

_SERVERS_OF_ROLES = {"whole": "server", "prefill": "prefill server", "decode": "decode server"}


def pool_notes(launcher: Launcher, launch: Launch, pool: PoolLaunch, role: Role) -> Iterator[str]:
    yield from _checkpoint_notes(launcher, launch)
    longest = pool.deployment.model.longest_context
    if longest and pool.max_request_tokens > longest:
        yield (
            f"Requests have up to {pool.max_request_tokens:,} tokens, and the model's config allows"
            f" {longest:,}. The engine will not start until its rope scaling allows that many."
        )
    if refusal := memory_refusal_of(pool.deployment, pool.memory):
        yield f"Lower the limit on requests if the engine does not start: {refusal}."
    largest_graph = max(launch.capture_sizes, default=0)
    if 0 < largest_graph < pool.full_batch_tokens and role != "prefill":
        yield (
            f"A full batch has {pool.full_batch_tokens:,} tokens and the largest graph has"
            f" {largest_graph:,}, so a full batch runs eagerly."
        )
    if pool.scheduler_settings is not None:
        yield "The lines name opperf-ml's scheduler, so install opperf-ml beside the engine."
    yield from launcher.notes(launch)


def variable_notes(commands: Iterable[Command]) -> Iterator[str]:
    variables: dict[str, dict[str, None]] = defaultdict(dict)
    for command in commands:
        for placeholder in placeholders(command):
            variables[placeholder.meaning][placeholder.variable] = None
    for meaning, names in variables.items():
        ordered = sorted(names, key=lambda name: (len(name), name))
        if len(ordered) == 1:
            yield f"Set {ordered[0]} to {meaning}."
        else:
            yield f"Set each of {ordered[0]} to {ordered[-1]} to {meaning}."


def settings_in_words(pool: PoolLaunch, role: Role) -> str:
    """For an engine that gets no line."""
    deployment = pool.deployment
    return (
        f"Start {pool.servers} x {_SERVERS_OF_ROLES[role]} with tp {deployment.tp}, ep"
        f" {deployment.ep}, dp {deployment.dp} and pp {deployment.pp}, with"
        f" {deployment.precision.name} weights and a cache in {deployment.precision.cache}. Give"
        f" each rank at most {pool.max_requests:,} requests of {pool.max_request_tokens:,} tokens,"
        f" and {pool.max_batch_tokens:,} tokens in a step."
    )


def _checkpoint_notes(launcher: Launcher, launch: Launch) -> Iterator[str]:
    checkpoint = launch.checkpoint
    if not (checkpoint.is_as_priced or launcher.quantises_as_it_loads(checkpoint)):
        yield (
            f"This needs another checkpoint: one whose weights are {checkpoint.dtype}, which the"
            " given one's are not. Put its path in place of the model's."
        )
    if (activations := launcher.activations(launch)) != checkpoint.activations:
        yield (
            f"On {launch.layout.hardware.name} the engine computes only in {activations}, so the"
            f" lines say that, though {checkpoint.activations} was priced."
        )
    if checkpoint.has_own_code:
        yield "The config names Python files of its own, and the lines let the engine run them."
