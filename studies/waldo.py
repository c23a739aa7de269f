"""The "Where's Waldo?" study: ε by population size, churn, a physician panel, and the attack."""

import math
import warnings
from itertools import product

import altair as alt
import numpy as np
import polars as pl
import statsmodels.api as sm
from common import DATA, print_table, run_study, save_chart
from waldo_panel import (
    CALIBRATED,
    CONV,
    GAN,
    NO_NOISE,
    PRODUCT,
    TARGETED,
    plot_trade_off,
    run_grid,
    study_panel,
    synthesize_rows,
)

import incrowd
from incrowd.reporting.charts import encode_series_color, make_chart_data

CALLS = [f"{time}{unit}" for time in ("Day", "Eve", "Night", "Intl") for unit in ("Mins", "Calls")]
DRIVERS = ["AccountLength", "IntlPlan", "VMailPlan", *CALLS, "CustServCalls"]
MODEL = f"Churn ~ {' + '.join(DRIVERS)}"  # equation 6
POPULATION_SIZES, EPSILONS = (3333, 1111), (0.01, 0.05, 0.1, 0.5, 1, 3, 5, 7, 13, math.inf)
REGRESS = "regress"
PLOTTED_COLUMNS = ("DayCalls", "EveMins")
AUDITS = [  # the method, its options, the rounds, and the paper's empirical ε
    ("real", {}, 100, "∞"),
    ("swap", {"rate": 0.05}, 100, "1.28"),
    ("swap", {"rate": 0.2}, 100, "0.51"),
    ("swap", {"rate": 0.5}, 100, "0.13"),
    ("copula", {}, 20, "0.12"),
    ("plain-gan", {}, 3, "0.06"),
    ("gan", {"epsilon": 5}, 3, "0.02"),
    ("marginal", {"epsilon": 5}, 5, ""),
]


def load_churn(people=3333):
    """The paper's 17 variables."""
    table = pl.read_csv(DATA / "churn.csv", separator=";")
    return table.drop("AreaCode", "Phone", "VMailMessage").sample(people, seed=0)


def fit_logit(rows):
    """An ordinary fit. A driver that the rows have lost gets a coefficient of 0."""
    drivers = (
        d if d in rows and rows[d].dtype.is_numeric() else pl.lit(0).alias(d) for d in DRIVERS
    )
    x = rows.select(pl.lit(1), *drivers).to_numpy()
    with warnings.catch_warnings(action="ignore"):  # very noisy rows may be separable
        return sm.GLM(rows["Churn"].to_numpy(), x, sm.families.Binomial(), missing="drop").fit()


def compute_deviation(real, estimates):
    fit = fit_logit(real)
    gaps = np.abs(estimates - fit.params)
    return {"MAPD": np.mean(gaps / np.abs(fit.params)), "z": np.mean(gaps / fit.bse)}


def study_population_size(out):
    """The paper's rule, ε₀√T / n at its mean ε₀, beside what the accountant asks for."""
    curve = []
    for people in (336, 1111, 3333, 10_000, 75_000, 1_000_000):
        methods = incrowd.plan(people=people, model=MODEL, columns=17, precision=0.05).methods
        needed = {name: figures["epsilon_needed"] for name, figures in methods.items()}
        curve.append({"people": people, "the paper's rule": 25.005 * 1e5**0.5 / people} | needed)
    print_table(curve)
    points = pl.DataFrame(curve).unpivot(index="people", variable_name="method", value_name="ε")
    chart = alt.Chart(make_chart_data(points.to_dicts())).mark_line(point=True)
    x, y = alt.X("people:Q").scale(type="log"), alt.Y("ε:Q").scale(type="log")
    save_chart(chart.encode(x, y, color="method:N"), out / "waldo-population.svg")


def run_churn(method, people, epsilon, repeat):
    """One protected fit of equation 6, or none if the job is refused."""
    real, run = (
        load_churn(people),
        {"method": method, "people": people, "ε": epsilon, "repeat": repeat},
    )
    try:
        if method == REGRESS:
            fit = incrowd.regress(
                real, MODEL, epsilon=min(epsilon, NO_NOISE), one_row_per_person=True
            ).params
            return run | compute_deviation(
                real, np.array([fit[term] for term in ("Intercept", *DRIVERS)])
            )
        rows = synthesize_rows(real, method, epsilon, people, MODEL)
    except incrowd.Refusal:
        return run
    return (
        run
        | compute_deviation(real, fit_logit(rows).params)
        | {name: list(rows[name]) for name in PLOTTED_COLUMNS}
    )


def plot_marginals(runs):
    real, panels = load_churn(), []
    for name, method in product(PLOTTED_COLUMNS, (GAN, PRODUCT)):
        drawn = runs.filter(pl.col("ε").is_in([0.1, 1, 3]), method=method, people=3333, repeat=0)
        columns = {f"ε = {e:g}": cells for e, cells in drawn["ε", name].drop_nulls().iter_rows()}
        edges = np.linspace(0, 1.2 * real[name].max(), 17)
        points = [
            {name: middle, "share": count / len(cells), "source": source}
            for source, cells in ({"real": real[name]} | columns).items()
            for middle, count in zip(
                edges[1:] - edges[1] / 2, np.histogram(cells, edges)[0], strict=True
            )
        ]
        chart = alt.Chart(make_chart_data(points), title=method, width=300, height=110).mark_line()
        panels.append(
            chart.encode(x=f"{name}:Q", y="share:Q", color=encode_series_color(["real", *columns]))
        )
    return alt.concat(*panels, columns=2)


def study_churn(out, repeats, epsilons):
    runs = run_grid(run_churn, repeats, POPULATION_SIZES, epsilons, headline=3)
    if GAN in repeats:  # the paper's network is convolutional, and too slow for the whole sweep
        runs += run_grid(run_churn, {CONV: 1}, POPULATION_SIZES, [3], headline=3)
    runs = pl.DataFrame(runs, infer_schema_length=None)
    table = runs.group_by("method", "people", "ε", maintain_order=True).agg(
        pl.median("MAPD", "z"),
        least=pl.min("MAPD"),
        most=pl.max("MAPD"),
        runs=pl.len(),
        refused=pl.col("MAPD").null_count(),
    )
    print_table(table.to_dicts())
    save_chart(plot_trade_off(table) & plot_trade_off(table, "z"), out / "waldo-churn.svg")
    save_chart(plot_marginals(runs), out / "waldo-marginals.svg")


def run_attack(method, options, rounds):
    """The empirical ε of one method, and the MAPD that it costs."""
    fixed = {"seed": 0, "jobs": 1}
    audit = incrowd.audit(
        load_churn(), method=method, trials=rounds, outlier_trials=0, **fixed, **options
    )
    *_, point = incrowd.compare(  # the real table always comes first
        load_churn(),
        target="Churn",
        repeats=1,
        columns=load_churn().columns,
        methods=[":".join(map(str, [method, *options.values()]))],
        measure=lambda real, protected: compute_deviation(real, fit_logit(protected).params),
        **fixed,
    ).to_dict()["settings"]
    metrics = {"empirical ε": audit.epsilon_hat, "ε at least": audit.epsilon_low}
    metrics |= {"by": audit.strongest.attack, "ceiling": audit.epsilon_ceiling}
    return {"method": audit.setting.label, "rounds": rounds} | metrics | {"MAPD": point["MAPD"]}


def study_attack(out, audits):
    table = [run_attack(*setting) | {"the paper": printed} for *setting, printed in audits]
    print_table(table)
    base = alt.Chart(make_chart_data(table), width=170, height=150).mark_bar()
    bars = (
        base.encode(x=f"{measure}:Q", y=alt.Y("method:N", sort=None, title=None))
        for measure in ("empirical ε", "ε at least", "MAPD")
    )
    save_chart(alt.hconcat(*bars).resolve_scale(y="shared"), out / "waldo-attack.svg")


def run_waldo_study(quick, out):
    """Repeat the paper's figures with its GAN, and with incrowd's default synthesizer."""
    study_population_size(out)
    if quick:  # no GAN: it takes too long
        study_churn(out, {PRODUCT: 1, REGRESS: 1}, [0.01, 3])
        study_panel(out, {PRODUCT: 1}, [168], [1140])
        study_attack(out, [("swap", {"rate": 0.05}, 1, "1.28")])
    else:
        study_churn(out, {GAN: 3, PRODUCT: 5, TARGETED: 5, CALIBRATED: 5, REGRESS: 5}, EPSILONS)
        study_panel(out, {CONV: 3, PRODUCT: 3, CALIBRATED: 3}, [336, 168], [3, 1140, 46_200])
        study_attack(out, AUDITS)


if __name__ == "__main__":
    run_study(run_waldo_study)
