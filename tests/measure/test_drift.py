"""A device whose speed changes during a run. The workers are scripted."""

import pytest

from opperf_ml.measure.run import dispatch
from opperf_ml.workflows import sample, train
from tests.measure.scripted import stored_rows, true_us


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(dispatch, "_RECOVERY_PAUSE_S", 0)


def test_a_slow_third_of_the_run_does_not_become_error(script, untracked, tmp_path):
    def error_in(home, **settings):
        script.set(noise=0.02, **settings)
        return train("gemm", budget=90, trials=1, home=home).error

    steady = error_in(tmp_path / "steady")
    assert steady["basis"] == "held-out"
    assert steady["noise_pct"] == pytest.approx(1.6, abs=0.8)
    third = len(script.journal) // 3
    for start in (0, third, 2 * third):
        home = tmp_path / f"slow from {start}"
        drifting = error_in(home, slow_requests=[start, start + third])
        assert drifting["mape_pct"] == pytest.approx(steady["mape_pct"], abs=2)
        assert max(row.latency_us / true_us(row.shape) for row in stored_rows(home)) < 1.15


def test_held_out_shapes_are_measured_among_the_others(script, home):
    sample("gemm", budget=90, holdout_sweeps=True)
    roles = [row.role for row in stored_rows(home)]
    overall_share = roles.count("holdout") / len(roles)
    third = len(roles) // 3
    for start in (0, third, 2 * third):
        share = roles[start : start + third].count("holdout") / third
        assert share == pytest.approx(overall_share, abs=0.1)
