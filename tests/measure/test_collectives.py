"""Collectives over Gloo, between real worker processes."""

from types import SimpleNamespace

from opperf_ml.hardware import find_profile
from opperf_ml.measure.run.fleet import open_fleet
from opperf_ml.measure.run.jobs import TimingMethod, screen
from opperf_ml.measure.run.team import Team
from opperf_ml.ops import get_family
from tests.measure.examples import complete


def test_a_team_measures_subgroups_and_recovers_from_a_dead_rank():
    shapes = [
        complete("collective", {"kind": "all_gather", "bytes": 6144, "ranks": 3}),
        complete("collective", {"kind": "all_to_all", "bytes": 4096, "ranks": 2}),
    ]
    with open_fleet(["cpu:0", "cpu:1", "cpu:2"]) as fleet:
        team = fleet.team()
        whole, pair = screen(team, get_family("collective"), find_profile("cpu"), shapes)

        def ask(job, action="measure"):
            return team.request(
                TimingMethod("eager", "warm").message("collective", [job], action), 60
            )

        assert ask(pair)["timings"][0]["latency_us"] > 0
        fleet.workers[1]._process.kill()
        assert "failure" in ask(whole)
        assert ask(whole, "check")["error"] == 0


def test_ranks_are_taken_evenly_from_the_nodes():
    workers = [SimpleNamespace(info=SimpleNamespace(kind="npu"))] * 6
    node_of_worker = "aabbba"
    team = Team(workers, node_of_worker, None, "")
    assert team.members({"ranks": 2, "nodes": 1}) == [0, 1]
    assert team.members({"ranks": 4, "nodes": 2}) == [0, 1, 2, 3]
    assert team.members({"ranks": 2, "nodes": 2}) == [0, 2]
    for ranks, nodes in ((4, 1), (3, 2), (3, 3), (1, 1)):
        assert team.members({"ranks": ranks, "nodes": nodes}) == []
    assert team.layouts() == [{"ranks": 6, "nodes": 2}]
