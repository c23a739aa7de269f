"""The physician panel of the "Where's Waldo?" study, and what it shares with the churn part."""

from itertools import product

import altair as alt
import polars as pl
from common import DATA, print_table, save_chart

import incrowd
from incrowd.reporting.charts import encode_series_color, make_chart_data

GAN, CONV = "dense GAN", "conv GAN"
PRODUCT, TARGETED, CALIBRATED = "share", "share --target", "share --model"
NO_NOISE = 1e6  # stands for the paper's ε = ∞
MODEL = "scripts ~ detailing + generalphys + specialist + mean_samples"
PANEL = {"person": "id", "time": "month", "schema": DATA / "detailing.schema.toml"}


def synthesize_rows(real, method, epsilon, people, model, **options):
    """Synthetic rows: by a GAN at the paper's δ of 1 / n, or by the defaults."""
    if method in (GAN, CONV):
        options |= {"method": "gan", "architecture": method.split()[0], "delta": 1 / people}
    options |= {TARGETED: {"target": model.split()[0]}, CALIBRATED: {"model": model}}.get(
        method, {}
    )
    options["one_row_per_person"] = "person" not in options
    return incrowd.share(real, epsilon=min(epsilon, NO_NOISE), **options).data


def plot_trade_off(table, loss="MAPD"):
    """The loss against a finite ε, for each population size."""
    points = make_chart_data(table.filter(pl.col("ε").is_finite()).drop_nulls("MAPD").to_dicts())
    chart = alt.Chart(points, width=300, height=170).mark_line(point=True)
    log = {"scale": alt.Scale(type="log", nice=False, padding=8), "axis": alt.Axis(grid=False)}
    x, y = alt.X("ε:Q", **log), alt.Y(f"{loss}:Q", **log)
    return chart.encode(x, y, color="method:N").facet(alt.Column("people:N", sort="descending"))


def run_panel(method, people, epsilon, repeat):
    """The four estimators' MAPD and the impulse responses, or nothing if the job is refused."""
    real = pl.read_csv(DATA / "detailing.csv").drop("lagged_scripts").filter(pl.col("id") <= people)
    run = {"method": method, "people": people, "ε": float(epsilon), "repeat": repeat}
    try:
        rows = synthesize_rows(real, method, epsilon, people, MODEL, **PANEL)
    except incrowd.Refusal:
        return run
    report = incrowd.evaluate(real, rows, model=MODEL, series="detailing,scripts", **PANEL).report
    each, dynamics = report["estimators"]["each"], report["dynamics"]
    (totals,) = (series for series in report["panel"]["totals"] if series["column"] == "scripts")
    figures = {name: fit["mapd"] for name, fit in each.items()} | {
        "MAPD": report["estimators"]["mapd"],
        "real effect": each["pooled"]["real"]["detailing"],
        "effect": each["pooled"]["protected"]["detailing"],
        "error of totals": totals["error"],
        "inside band": dynamics["inside"],
    }
    return run | figures | {"dynamics": dynamics}


def plot_responses(runs):
    """Prescriptions after one more call, at each ε, over the real panel's 95% band."""
    paths = {"real": runs[0]["dynamics"]["real"]}
    paths |= {f"ε = {run['ε']:g}": run["dynamics"]["protected"] for run in runs}
    points = [
        {"month": month, "source": source} | {part: path[part][month][0][1] for part in path}
        for source, path in paths.items()
        for month in range(len(path["estimate"]))
    ]
    chart = alt.Chart(make_chart_data(points), width=220, height=170)
    chart = chart.encode(
        x=alt.X("month:Q").title("Months after the call"), color=encode_series_color([*paths])
    )
    band = chart.transform_filter(alt.datum.source == "real").mark_area(fillOpacity=0.15)
    band = band.encode(y=alt.Y("low:Q").title("Response"), y2="high:Q", color=alt.value("gray"))
    return (band + chart.mark_line().encode(y="estimate:Q")).properties(title=runs[0]["method"])


def run_grid(run, repeats, population_sizes, epsilons, headline):
    """Run each method once at each ε, and as often as `repeats` says at the paper's headline ε."""
    return [
        run(method, people, epsilon, repeat)
        for method, people, epsilon in product(repeats, population_sizes, epsilons)
        for repeat in range(repeats[method] if epsilon == headline else 1)
    ]


def study_panel(out, repeats, population_sizes, epsilons):
    runs = run_grid(run_panel, repeats, population_sizes, epsilons, headline=1140)
    figures = pl.DataFrame([{k: v for k, v in run.items() if k != "dynamics"} for run in runs])
    table = figures.group_by("method", "people", "ε", maintain_order=True).agg(
        pl.exclude("repeat").median(), runs=pl.len(), refused=pl.col("MAPD").null_count()
    )
    print_table(table.to_dicts())
    save_chart(plot_trade_off(table), out / "waldo-panel.svg")
    drawn = [
        r
        for r in runs
        if "dynamics" in r and (r["people"], r["repeat"]) == (population_sizes[0], 0)
    ]
    panels = (
        plot_responses([run for run in drawn if run["method"] == method]) for method in repeats
    )
    save_chart(alt.hconcat(*panels).resolve_scale(y="shared"), out / "waldo-responses.svg")
