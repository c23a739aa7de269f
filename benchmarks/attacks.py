"""The attacks' speed and power: `python benchmarks/attacks.py speed|accuracy|compare`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import polars as pl
from common import DATA, command, peer_python, print_table, timed

import incrowd
from incrowd.core.mechanisms import ExactNoise
from incrowd.evaluation.attacks.risk import measure_risk

CHURN = DATA / "churn.csv"
PEER_ATTACKS = 100  # of each kind; its default of 500 takes minutes
ANONYMETER = f"""
import sys, time, pandas
from anonymeter.evaluators import InferenceEvaluator, LinkabilityEvaluator, SinglingOutEvaluator
train, protected, control = (pandas.read_csv(f"{{sys.argv[1]}}/{{n}}.csv") for n in range(3))
names = list(train)
tables = dict(ori=train, syn=protected, control=control, n_attacks={PEER_ATTACKS})
start = time.perf_counter()
SinglingOutEvaluator(**tables).evaluate(mode="multivariate")
LinkabilityEvaluator(**tables, aux_cols=(names[::2], names[1::2])).evaluate(n_jobs=1)
InferenceEvaluator(**tables, aux_cols=names[:-1], secret="y").evaluate(n_jobs=1)
print(time.perf_counter() - start)
"""


class NoNoise(ExactNoise):
    """A broken source, which the audit must catch."""

    def gaussian(self, exact, scale):
        return exact


def measure_speed():
    bank = pl.read_csv(DATA / "bank-full.csv", separator=";").sample(
        fraction=1, shuffle=True, seed=0
    )
    train, control = bank[:36_000], bank[36_000:]
    tables = train, incrowd.mask(train, method="swap", seed=0).data, control
    measure_risk(*(table.head(50) for table in tables))  # loads the compiled search
    python = peer_python("anonymeter", "anonymeter==1.1.0")
    with tempfile.TemporaryDirectory() as directory:
        for number, table in enumerate(tables):
            table.write_csv(Path(directory) / f"{number}.csv")
        peer = float(subprocess.check_output([python, "-W", "ignore", "-c", ANONYMETER, directory]))
    print_table(
        [
            {
                "Job": "The risk section on bank: five attacks on 3,000 targets or more",
                "Seconds": timed(measure_risk, *tables, sensitive=["y"])[1],
                f"anonymeter 1.1.0: three attacks, {PEER_ATTACKS} tries each": peer,
            }
        ]
    )


def time_compare():
    with tempfile.TemporaryDirectory() as directory:
        seconds, _ = command(
            "compare", CHURN, "--target", "Churn", "--out", f"{directory}/frontier"
        )
    print_table([{"Job": "`compare` on churn, at its defaults", "Seconds": seconds}])


def measure_accuracy():
    settings = [
        {"method": "real"},
        *({"method": "swap", "rate": rate} for rate in (0.05, 0.2, 0.5)),
        *({"method": name} for name in ("noise", "mondrian", "copula", "plain-gan")),
        *({"method": name, "epsilon": 1} for name in ("gan", "marginal")),
    ]
    rows = [_make_row(incrowd.audit(CHURN, seed=0, **setting)) for setting in settings]
    with mock.patch("incrowd.methods.ExactNoise", NoNoise):
        broken = incrowd.audit(CHURN, method="marginal", epsilon=1, seed=0, jobs=1)
    print_table([*rows, _make_row(broken, ", noise off")])


def _make_row(audit, remark=""):
    print(audit, end="\n\n", file=sys.stderr)
    metrics = ("epsilon_hat", "epsilon_low", "epsilon_ceiling")
    return {
        "Method": audit.setting.label + remark,
        **{f"`{name}`": f"{getattr(audit, name):.2f}" for name in metrics},
    }


if __name__ == "__main__":
    {"speed": measure_speed, "compare": time_compare, "accuracy": measure_accuracy}[sys.argv[1]]()
