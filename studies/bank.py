"""The bank thesis: three models, two masks on five columns, and what attacks recover from them.

`add_printed_noise` follows the thesis to the letter, and HIDES NEXT TO NOTHING. The sound form of
that mask is `incrowd.mask(method="noise")`, and `incrowd.share` gives a guarantee.
"""

import warnings
from functools import cache

import altair as alt
import numpy as np
import polars as pl
from common import DATA, print_table, run_study, save_chart
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import incrowd
from incrowd.reporting.charts import make_chart_data

FLAGS = ("default", "housing", "loan", "y")
CATEGORIES = ("job", "marital", "education", "contact", "month", "poutcome")
NUMBERS, BINARIES = ("age", "balance"), ("housing", "marital_married", "education_tertiary")
MASKED = [*NUMBERS, *BINARIES]


def make_network(*layers):
    return make_pipeline(StandardScaler(), MLPClassifier(layers, max_iter=17, random_state=42))


MODELS = {
    "logit": lambda: make_pipeline(StandardScaler(), LogisticRegression(C=1e6, max_iter=300)),
    "network": lambda: make_network(100, 50),
    "tuned network": lambda: make_network(50, 110, 110),
    "forest": lambda: RandomForestClassifier(random_state=42),
    "tuned forest": lambda: RandomForestClassifier(
        max_depth=20, min_samples_split=5, random_state=42
    ),
}


@cache
def load_bank(rows):
    """Section 3.3. Dropping a `pdays` of 365 or more gives the 44,517 rows of table 4.1."""
    table = pl.read_csv(DATA / "bank-full.csv", separator=";").filter(pl.col("pdays") < 365)
    table = table.with_columns(pl.col("balance", "pdays").clip(0))
    return table.drop("duration").gather_every(len(table) // (rows or len(table)))


def encode_dummies(table, like):
    """The thesis's 48 columns, with a dummy for each category of `like`."""
    dummies = {f"{c}_{v}": pl.col(c) == v for c in CATEGORIES for v in like[c].unique().sort()}
    return table.with_columns(pl.col(FLAGS) == "yes", **dummies).drop(CATEGORIES).cast(pl.Int64)


def split_rows(table):
    return [
        table[rows]
        for rows in train_test_split(np.arange(len(table)), test_size=0.2, random_state=42)
    ]


def score_model(model, train, test):
    with warnings.catch_warnings(action="ignore"):  # a network stops after the thesis's epochs
        fit = MODELS[model]().fit(train.drop("y").to_numpy(), train["y"].to_numpy())
    probabilities, y = fit.predict_proba(test.drop("y").to_numpy())[:, 1], test["y"].to_numpy()
    return {
        "accuracy %": 100 * np.mean((probabilities > 0.5) == y),
        "AUC": roc_auc_score(y, probabilities),
    }


def run_model(model, left_out, rows):
    table = encode_dummies(load_bank(rows), load_bank(rows))
    unused = [name for name in table.columns if name.startswith(left_out)]
    return {"model": model, "without": ", ".join(left_out)} | score_model(
        model, *split_rows(table.drop(unused))
    )


def run_report_models(tune, rows):
    """The report's own three models, trained on the real rows and on a release at ε = 1."""
    train, test = split_rows(load_bank(rows))
    release = incrowd.share(train, epsilon=1, target="y", one_row_per_person=True).data
    report = incrowd.evaluate(train, release, holdout=test, target="y", tune=tune).report
    (result,) = report["prediction"]
    return [
        {"model": model, "tuned": tune, "trained on": side}
        | {"accuracy %": 100 * fit["accuracy"], "AUC": fit["auc"]}
        for side in ("real", "protected")
        for model, fit in result[side].items()
    ]


def add_printed_noise(table, rate, rng):
    """Flip a share of each binary column, and add noise of σ = 0.1 to a share of each number."""

    def picked():
        return pl.Series(rng.permutation(len(table)) < rate * len(table))

    return table.with_columns(
        *(table[name] + picked() * rng.normal(0, 0.1, len(table)) for name in NUMBERS),
        *(table[name] ^ picked().cast(pl.Int64) for name in BINARIES),
    )


def invert_mask(masked, flipped):
    """The five columns after the obvious inversions, which need only the masked table."""
    siblings = {
        name: 1 - pl.sum_horizontal(pl.selectors.starts_with(name.split("_")[0]).exclude(name))
        for name in BINARIES[1:]
    }
    housing = 1 - pl.col("housing") if flipped else "housing"
    return masked.select(pl.col(NUMBERS).round(), housing=housing, **siblings)


def run_attacks(train, protected, test):
    """The low end of each attack's 95% interval of risk. The unmasked columns are known."""
    known = [name for name in train.columns if name not in MASKED]
    result = incrowd.evaluate(train, protected, holdout=test, sensitive=MASKED[:3], known=known)
    return {f"{one['attack']} %": 100 * one["low"] for one in result.report["risk"]["attacks"]}


def run_mask(method, level, rows):
    """As in the thesis, the whole table is masked and then split, so test rows are masked too."""
    table, rate = encode_dummies(load_bank(rows), load_bank(rows)), level / 100
    if method == "sampling":
        masked = incrowd.mask(table, method="swap", columns=MASKED, rate=rate, seed=level).data
    else:
        masked = add_printed_noise(table, rate, np.random.default_rng(level))
    right = invert_mask(masked, flipped=method == "noise" and rate > 0.5) == table[MASKED]
    recovered = right.with_columns(pl.all_horizontal(MASKED).alias("all five")).mean() * 100
    (train, test), (masked_train, masked_test) = split_rows(table), split_rows(masked)
    return (
        {"method": method, "level %": level}
        | score_model("tuned forest", masked_train, masked_test)
        | {f"{name} recovered %": share for name, share in recovered.row(0, named=True).items()}
        | run_attacks(train, masked_train, test)
    )


def run_share(epsilon, repeat, rows):
    """The thesis's forest, trained on a private release and tested on real rows."""
    real = load_bank(rows)
    train, test = split_rows(real)
    release = incrowd.share(train, epsilon=epsilon, target="y", one_row_per_person=True).data
    train, release, test = (encode_dummies(table, real) for table in (train, release, test))
    result = score_model("tuned forest", release, test) | run_attacks(train, release, test)
    return {"method": f"share, ε = {epsilon}", "repeat": repeat} | result


def plot_by_level(masks, references, measures):
    """One panel for each measure, with a dashed line for each reference that has it."""
    panels = []
    for measure in measures:
        y = alt.Y(f"{measure}:Q", title=None).scale(zero=False)
        colour = alt.Color("method:N", sort=None)
        lines = (
            alt.Chart(make_chart_data(masks))
            .mark_line(point=True)
            .encode(x="level %:Q", y=y, color=colour)
        )
        rules = alt.Chart(make_chart_data(one for one in references if measure in one))
        rules = rules.mark_rule(strokeDash=[4, 3]).encode(y, color=colour)
        panels.append((lines + rules).properties(title=measure, width=290, height=140))
    return alt.concat(*panels, columns=2)


def run_bank_study(quick, out):
    """Repeat the thesis's models and masks, attack the masked tables, and compare with `share`."""
    rows, repeats = (2000, 1) if quick else (None, 3)
    levels = {"sampling": range(10, 101, 10), "noise": (25, 50, 75, 100)}
    levels = {"noise": [100]} if quick else levels
    guess = {
        "method": "always no",
        "accuracy %": 100 * (split_rows(load_bank(rows))[1]["y"] == "no").mean(),
    }
    print_table([guess])
    models = [run_model(model, (), rows) for model in (["tuned forest"] if quick else MODELS)]
    blind = run_model("tuned forest", tuple(name.split("_")[0] for name in MASKED), rows)
    print_table([*models, blind])
    masks = [run_mask(method, level, rows) for method in levels for level in levels[method]]
    print_table(masks)
    releases = [run_share(1, repeat, rows) for repeat in range(repeats)]
    print_table(releases)
    if not quick:
        print_table([row for tune in (False, True) for row in run_report_models(tune, rows)])

    private = pl.DataFrame(releases).group_by("method").mean().row(0, named=True)
    references = [private, guess, models[-1] | {"method": "unmasked"}]
    save_chart(plot_by_level(masks, references, ["accuracy %", "AUC"]), out / "bank-models.svg")
    risks = ["all five recovered %", "Singling out %", "Inferring age %", "Inferring balance %"]
    save_chart(plot_by_level(masks, references, risks), out / "bank-attacks.svg")


if __name__ == "__main__":
    run_study(run_bank_study)
