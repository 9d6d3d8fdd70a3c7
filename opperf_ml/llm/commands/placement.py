"""Which devices of which machines each server takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opperf_ml.core.errors import UsageError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.commands.pool import PoolLaunch
from opperf_ml.llm.deployment import Deployment


class Seat(NamedTuple):
    """The devices that a server has on one machine."""

    machine: int
    devices: range


Seats = list[Seat]  # Those of one server, its head's first.


def machines_for(pools: Sequence[PoolLaunch]) -> int:
    """Count the machines that `launch_lines` would use.

    Args:
        pools: The pools, with any prefill pool first.

    Returns:
        The whole machines, of `Hardware.node_devices` each.
    """
    return len({seat.machine for servers in place(pools) for seats in servers for seat in seats})


def place(pools: Sequence[PoolLaunch]) -> list[list[Seats]]:
    """Each pool's servers, each on the first machines that have room.

    The pool with the widest seats goes first. That leaves the fewest gaps, and where the widths are
    powers of two, no server straddles two packages of dies.
    """
    chips = {pool.deployment.hardware.name for pool in pools}
    if len(chips) > 1:
        raise UsageError(f"the pools are on {' and '.join(sorted(chips))}; they must share a chip")
    taken: list[int] = []  # For each machine, how many of its devices.
    placed = {}
    widths = [pool.deployment.devices // nodes_of(pool.deployment) for pool in pools]
    for number in sorted(range(len(pools)), key=lambda number: -widths[number]):
        placed[number] = list(_place_servers(pools[number], taken))
    return [placed[number] for number in range(len(pools))]


def nodes_of(deployment: Deployment) -> int:
    """The fewest machines that can take equal parts of a server, as engines insist.

    A part is either whole data-parallel ranks, or an equal share of one.
    """
    node_devices = int(deployment.hardware.node_devices)
    rank_devices = deployment.devices // deployment.dp
    if rank_devices <= node_devices:
        fewest = ceil_div(deployment.dp, node_devices // rank_devices)
        return _next_divisor(deployment.dp, fewest)
    return deployment.dp * _next_divisor(rank_devices, ceil_div(rank_devices, node_devices))


def _next_divisor(number: int, least: int) -> int:
    return next(divisor for divisor in range(least, number + 1) if number % divisor == 0)


def _place_servers(pool: PoolLaunch, taken: list[int]) -> Iterator[Seats]:
    nodes = nodes_of(pool.deployment)
    width = pool.deployment.devices // nodes
    most_taken = pool.deployment.hardware.node_devices - width
    machine = 0
    for _ in range(pool.servers):
        seats: Seats = []
        for _ in range(nodes):
            if seats:
                machine += 1
            while machine < len(taken) and taken[machine] > most_taken:
                machine += 1
            if machine == len(taken):
                taken.append(0)
            seats.append(Seat(machine, range(taken[machine], taken[machine] + width)))
            taken[machine] += width
        yield seats
