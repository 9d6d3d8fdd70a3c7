"""A device whose speed changes during a run. The workers are scripted."""

import pytest

from opperf_ml.data.store import Store
from opperf_ml.measure.run import dispatch
from opperf_ml.workflows import sample, train


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(dispatch, "_RECOVERY_PAUSE_S", 0)


def test_a_slow_third_of_the_run_does_not_become_error(script, untracked, tmp_path):
    def error(name, **settings):
        script.set(noise=0.02, **settings)
        return train("gemm", budget=90, trials=1, home=tmp_path / name).error

    steady = error("steady")
    third = len(script.journal) // 3
    assert steady["basis"] == "held-out" and steady["noise_pct"] == pytest.approx(1.6, abs=0.8)
    for place in range(3):
        drifting = error(f"slow {place}", slow_requests=[place * third, (place + 1) * third])
        assert drifting["mape_pct"] == pytest.approx(steady["mape_pct"], abs=2)
        rows = Store(tmp_path / f"slow {place}/measurements.sqlite").measurements(
            "ascend-910b2", "gemm"
        )
        assert max(row.latency_us / script.true_us(row.shape) for row in rows) < 1.15


def test_held_out_shapes_are_measured_among_the_others(script, home):
    sample("gemm", budget=90, holdout_sweeps=True)
    roles = [
        row.role for row in Store(home / "measurements.sqlite").measurements("ascend-910b2", "gemm")
    ]
    third, share = len(roles) // 3, roles.count("holdout") / len(roles)
    for start in (0, third, 2 * third):
        assert roles[start : start + third].count("holdout") / third == pytest.approx(
            share, abs=0.1
        )
