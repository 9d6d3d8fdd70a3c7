"""The launch lines of a fleet: one for each server on each of its machines."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.backends.launcher import Command, Handoff, Launch, Launcher, Process, Role, Word
from opperf_ml.llm.commands import notes
from opperf_ml.llm.commands.placement import Seats, place
from opperf_ml.llm.commands.pool import PoolLaunch, launch_of
from opperf_ml.llm.commands.refusals import handoff_refusal_of, refusal_of
from opperf_ml.llm.commands.shell import model_word, shell_line, shell_words
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment


@dataclass(frozen=True)
class Lines:
    """How to start a fleet.

    Attributes:
        commands: A line of shell for each process, those of a prefill pool first.
        roles: For each line, "prefill", "decode" or "whole".
        machines: For each line, the machine that runs it, from 0.
        notes: What the user has to do or know besides, in whole sentences.
    """

    commands: list[str]
    roles: list[Role]
    machines: list[int]
    notes: list[str]


def launch_lines(
    model: str | os.PathLike[str] | None,
    config: ModelConfig,
    servers: PoolLaunch,
    prefill: PoolLaunch | None = None,
) -> Lines:
    """Write the lines that start a fleet as it was priced.

    Args:
        model: The model's folder or id, as the user gave it. With None, the lines read `$MODEL`.
        config: Its config, as `read_config` gives it.
        servers: The pool that serves requests, or with `prefill`, the one that decodes.
        prefill: The pool that computes prompts, if they have one of their own.

    Returns:
        The lines. An engine whose lines are not written gets none, and its settings as notes.

    Raises:
        UsageError: The engine would refuse a pool's split, or could not join the two pools.
    """
    pools: dict[Role, PoolLaunch] = {"whole": servers}
    if prefill:
        pools = {"prefill": prefill, "decode": servers}
    _check(servers, prefill)
    backend = servers.deployment.backend
    if not backend.launcher:
        settings = [notes.settings_in_words(pool, role) for role, pool in pools.items()]
        absence = f"No launch line is written for {backend.engine or 'a device with no engine'}."
        return Lines([], [], [], [absence, *settings])
    fleet = _Fleet(
        launcher=backend.launcher,
        pools=pools,
        launches={role: launch_of(config, pool) for role, pool in pools.items()},
        seats=dict(zip(pools, place(list(pools.values())), strict=True)),
    )
    return fleet.lines(model_word(model))


def vllm_flags(config: ModelConfig, pool: PoolLaunch) -> str:
    """Write the flags of one `vllm serve`, whichever engine was priced.

    Args:
        config: The model's config, as `read_config` gives it.
        pool: The pool that the server is one of.

    Returns:
        The flags, quoted for a shell. They say nothing of machines, ports or the environment.
    """
    deployment = pool.deployment
    if deployment.backend.engine != "vllm":
        options = replace(deployment.options, engine="vllm")
        deployment = Deployment.of(config, deployment.hardware, options, deployment.limits)
    launcher = deployment.backend.launcher
    assert launcher, "vLLM's lines are written for every vendor's chips"
    return shell_words(launcher.flags(launch_of(config, replace(pool, deployment=deployment))))


def _check(servers: PoolLaunch, prefill: PoolLaunch | None) -> None:
    refusal = refusal_of(servers.deployment)
    if prefill:
        refusal = refusal or refusal_of(prefill.deployment)
        refusal = refusal or handoff_refusal_of(prefill.deployment, servers.deployment)
    if refusal:
        raise UsageError(f"the engine would not start: {refusal}")


class _Line(NamedTuple):
    role: Role
    machine: int
    command: Command


@dataclass(frozen=True)
class _Fleet:
    launcher: Launcher
    pools: dict[Role, PoolLaunch]
    launches: dict[Role, Launch]
    seats: dict[Role, list[Seats]]

    def lines(self, model: Word) -> Lines:
        lines = list(self._lines(model))
        commands = [line.command for line in lines]
        return Lines(
            commands=[shell_line(command) for command in commands],
            roles=[line.role for line in lines],
            machines=[line.machine for line in lines],
            notes=list(dict.fromkeys([*self._notes(), *notes.variable_notes(commands)])),
        )

    @property
    def _is_split(self) -> bool:
        return "prefill" in self.pools

    def _lines(self, model: Word) -> Iterator[_Line]:
        tenants = Counter(
            seat.machine for servers in self.seats.values() for seats in servers for seat in seats
        )
        earlier_devices = 0
        for role, launch in self.launches.items():
            for server, seats in enumerate(self.seats[role]):
                handoff = self._handoff(role, server, earlier_devices)
                earlier_devices += self.pools[role].deployment.devices
                for process in self._processes(seats, tenants):
                    environment, words = self.launcher.command(model, launch, process, handoff)
                    visibility = self.launcher.visibility(launch.layout.hardware, process)
                    yield _Line(
                        role, process.machine, Command({**visibility, **environment}, words)
                    )

    def _processes(self, seats: Seats, tenants: Counter[int]) -> Iterator[Process]:
        head = seats[0]
        for node_rank, seat in enumerate(seats):
            yield Process(
                machine=seat.machine,
                devices=seat.devices,
                node_rank=node_rank,
                nodes=len(seats),
                head_machine=head.machine,
                port_offset=head.devices.start,
                shares_machine=tenants[seat.machine] > 1,
                is_networked=len(seats) > 1 or (self._is_split and len(tenants) > 1),
            )

    def _handoff(self, role: Role, server: int, port_offset: int) -> Handoff | None:
        if not self._is_split:
            return None
        first_head = self.seats["prefill"][0][0]
        return Handoff(
            role=role,
            server=server,
            port_offset=port_offset,
            prefill=self.launches["prefill"].layout,
            decode=self.launches["decode"].layout,
            prefill_machine=first_head.machine,
        )

    def _notes(self) -> Iterator[str]:
        for role, pool in self.pools.items():
            yield from notes.pool_notes(self.launcher, self.launches[role], pool, role)
        if self._is_split:
            yield self.launcher.handoff_note()
        elif (servers := self.pools["whole"].servers) > 1:
            yield (
                f"The {servers} servers need a router in front, which sends each request to the"
                " least busy."
            )
