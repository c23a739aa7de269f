import json

import numpy as np
import polars as pl
import pytest
from support.cli import run_command
from support.noise import SeededNoise

import incrowd
from incrowd import UserError

RNG = np.random.default_rng(0)
TABLE = pl.DataFrame({name: RNG.integers(0, 100, 1500) for name in "abcdef"})


class NoNoise(SeededNoise):
    def gaussian(self, exact, scale):
        return exact


def run_audit(data=TABLE, **options):
    return incrowd.audit(data, **{"trials": 4, "outlier_trials": 0, "seed": 0, "jobs": 1} | options)


def test_real_data_scores_at_its_ceiling(tmp_path):
    TABLE.write_csv(tmp_path / "in.csv")
    line = ["audit", str(tmp_path / "in.csv"), "--method", "real", "--trials", "3", "--jobs", "1"]
    result = json.loads(run_command([*line, "--json"]))
    assert result["epsilon_low"] == result["epsilon_ceiling"] > 4
    assert result["epsilon_hat"] == pytest.approx(result["epsilon_ceiling"])


def test_more_swapping_scores_lower():
    light, medium, heavy = (run_audit(method="swap", rate=rate) for rate in (0.05, 0.2, 0.5))
    assert light.epsilon_hat > medium.epsilon_hat > heavy.epsilon_hat
    assert light.epsilon_low > medium.epsilon_low > heavy.epsilon_low > 0


@pytest.mark.parametrize(("noise", "is_refuted"), [(SeededNoise(), False), (NoNoise(), True)])
def test_synthesizer_is_refuted_only_without_noise(noise, is_refuted, monkeypatch):
    monkeypatch.setattr("incrowd.methods.ExactNoise", lambda: noise)
    flags = pl.DataFrame({"flag": np.arange(4500) % 3 // 2})
    result = run_audit(flags, method="marginal", epsilon=0.5, trials=1, outlier_trials=44)
    assert result.games[1].ceiling > 0.5
    assert result.is_refuted == is_refuted == ("REFUTED" in repr(result))
    assert incrowd.ledger().to_dict()["datasets"] == []


@pytest.mark.parametrize("ranges", [False, True])
def test_outlier_is_detected_under_k_anonymity(ranges):
    result = run_audit(method="mondrian", k=20, ranges=ranges, trials=1, outlier_trials=40)
    extremes = next(a for a in result.games[1].attacks if a.attack == "extreme values")
    assert extremes.epsilon_low == extremes.epsilon_ceiling > 0


def test_membership_is_sampled_per_person():
    visits = pl.concat([TABLE.head(300).with_row_index("who")] * 5)
    result = run_audit(visits, method="real", person="who", trials=2, outlier_trials=2)
    assert (result.people, result.games[0].attacks[0].trials) == (300, 400)
    assert result.epsilon_low == result.epsilon_ceiling


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "marginal"}, "needs `epsilon=`"),
        ({"method": "marginal", "epsilon": 0.001}, "a third of the people"),
        ({"method": "swap", "rate": 2}, "from 0 to 1"),
        ({"method": "swap", "epsilon": 1}, "does not apply"),
        ({"method": "real", "trials": 0}, "`trials=`"),
        ({"method": "real", "rows": 20}, "at least 60 people"),
    ],
)
def test_invalid_options_raise(options, message, monkeypatch):
    monkeypatch.setattr("incrowd.methods.ExactNoise", SeededNoise)
    with pytest.raises(UserError, match=message):
        run_audit(**options)
