"""Natali and Stratton's study of private attribution: k-anonymity, noisy gradients, and both.

`fit_as_printed` and `compute_printed_credit` follow the paper to the letter, and so have NO PRIVACY
GUARANTEE: the noise is scaled to the data, ε is spent anew on each step and coefficient, a person
has many rows, and the credit is an exact sum. `incrowd.attribute` is the sound form.
"""

import time
from itertools import product

import altair as alt
import numpy as np
import polars as pl
from common import print_table, run_study, save_chart
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import incrowd
from incrowd.reporting.charts import make_chart_data

CHANNELS, PERIODS = ("search", "social"), 10
TOLERANCE, MAX_STEPS = 3e-4, 600
NO_NOISE = 1e9
PRINTED, PRODUCT = "printed pipeline (no guarantee)", "incrowd attribute"


def build_panel(log, people):
    """A row for each person and period: exposure so far to each channel, and the outcome."""
    cell = (log["person"] - 1) * PERIODS + (log["time"] - log["time"].min()).dt.total_days()
    columns = {}
    for name in (None, *CHANNELS):  # Mondrian breaks ties in favour of the first column
        counts = np.bincount(cell, log["channel"].eq_missing(name), people * PERIODS)
        columns[name or "y"] = (
            counts.reshape(-1, PERIODS).cumsum(axis=1).ravel() if name else counts
        )
    return pl.DataFrame(columns)


def fit_as_printed(x, y, epsilon, rng):
    """Gradient descent with Laplace noise. Exposures are centred, so that it takes fewer steps."""
    terms = np.vstack([np.ones(len(y)), (x - x.mean(axis=0)).T])
    rate, beta = 4 / np.linalg.eigvalsh(terms @ terms.T / len(y))[-1], np.zeros(len(terms))
    for step in range(1, MAX_STEPS + 1):  # noqa: B007
        jacobian = terms * (expit(beta @ terms) - y)
        noise = rng.laplace(0, np.abs(jacobian).max(axis=1) / epsilon)
        gradient = (jacobian.sum(axis=1) + noise) / len(y)
        beta -= rate * gradient
        if np.linalg.norm(gradient) <= TOLERANCE:
            break
    return beta[0] - x.mean(axis=0) @ beta[1:], beta[1:], step


def compute_printed_credit(x, y, intercept, effects):
    return np.array(
        [y.sum() - expit(intercept + x @ (effects * kept)).sum() for kept in 1 - np.eye(2)]
    )


def mask_rows(rows, share):
    """Mondrian over exposures and outcome; the masked rows, their distance, and the classes."""
    if not share:
        return rows, 0.0, rows.n_unique()
    masked = incrowd.mask(rows, method="mondrian", columns=rows.columns, k=round(share * len(rows)))
    return masked.data, masked.l1_distance, masked.classes.count


def run_as_printed(rows, share, epsilon, rng):
    start = time.process_time()
    masked, distance, classes = mask_rows(rows, share)
    x, y = masked[CHANNELS].to_numpy(), masked["y"].to_numpy()
    intercept, effects, steps = fit_as_printed(x, y, epsilon, rng)
    credit, seconds = compute_printed_credit(x, y, intercept, effects), time.process_time() - start
    facts = {"distance": distance, "classes": classes, "steps": steps}
    return score_run(rows, credit, effects, seconds) | facts


def run_product(log, rows, epsilon):
    start, names = time.process_time(), ("person", "time", "channel", "conversion")
    data = incrowd.attribute(log, epsilon=epsilon, delta=1e-6, **{n: n for n in names}).to_dict()
    credit = {one["channel"]: one["conversions"] for one in data["channels"]}
    effects = [data["model"]["effects"][name] for name in CHANNELS]
    return score_run(
        rows, [credit[name] for name in CHANNELS], effects, time.process_time() - start
    )


def score_run(rows, credit, effects, seconds):
    auroc = roc_auc_score(rows["y"], rows[CHANNELS].to_numpy() @ effects)
    return {"credit": np.array(credit), "AUROC": auroc, "seconds": seconds}


def compare_runs(run, baseline):
    """A run's credit and time, relative to the same method's without protection."""
    errors = dict(zip(CHANNELS, 100 * (run["credit"] / baseline["credit"] - 1), strict=True))
    rest = {key: value for key, value in run.items() if key not in ("credit", "seconds")}
    return errors | rest | {"time": run["seconds"] / baseline["seconds"]}


def find_first_fractional_k(rows):
    """The least k, in hundredths of the rows, at which the masked outcome is not all 0 or 1."""
    shares = np.arange(1, 51) / 100
    return next(s for s in shares if not mask_rows(rows, s)[0]["y"].is_in([0.0, 1.0]).all())


def run_sweep(seed, people, shares, epsilons, product_epsilons):
    rng = np.random.default_rng(seed)
    options = {"people": people, "periods": PERIODS, "base_rate": 0.6, "seed": seed}
    log = incrowd.simulate("journeys", **options).data
    rows = build_panel(log, people)
    baseline = run_as_printed(rows, 0, NO_NOISE, rng)
    cells = [*product(shares, [NO_NOISE]), *product([0, 0.01, 0.08], epsilons)]
    for share, epsilon in cells:
        run = run_as_printed(rows, share, epsilon, rng)
        yield {"method": PRINTED, "k %": 100.0 * share, "ε": epsilon} | compare_runs(run, baseline)
    baseline = run_product(log, rows, NO_NOISE)
    for epsilon in product_epsilons:
        run = run_product(log, rows, epsilon)
        yield {"method": PRODUCT, "k %": 0.0, "ε": epsilon} | compare_runs(run, baseline)
    print(f"Log {seed}: {rows['y'].mean():.1%} of outcomes are 1, and the outcome turns", end=" ")
    print(f"fractional at k = {find_first_fractional_k(rows):.0%} of rows.")


def plot_lines(table, x, measures, color):
    """One small panel for each measure."""
    scale = alt.Scale(type="log") if x == "ε" else alt.Scale()
    base = (
        alt.Chart(make_chart_data(table.to_dicts()))
        .mark_line(point=True)
        .properties(width=190, height=130)
    )
    base = base.encode(x=alt.X(f"{x}:Q", scale=scale), color=f"{color}:N")
    panels = (
        base.encode(y=alt.Y(f"{measure}:Q", title=None, scale=alt.Scale(zero=False))).properties(
            title=measure
        )
        for measure in measures
    )
    return alt.concat(*panels, columns=3)


def run_attribution_study(quick, out):
    """Sweep k, ε and both on simulated journeys, by the paper's method and by incrowd's."""
    if quick:
        repeats, settings = 2, (1500, [0, 0.3], [1.0], [10.0])
    else:
        shares = [0, 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.12, 0.16]
        repeats, settings = 5, (10_000, shares, [0.003, 0.02, 0.1, 1.0], [0.5, 1.0, 3.0, 10.0])
    runs = pl.DataFrame([run for seed in range(repeats) for run in run_sweep(seed, *settings)])
    table = runs.group_by("method", "k %", "ε", maintain_order=True).agg(
        pl.mean("distance", "classes", "AUROC", "steps"),
        pl.median("time").alias("time, times unprotected"),
        pl.mean_horizontal(pl.mean(name) for name in CHANNELS).alias("bias %"),
        pl.mean_horizontal(pl.std(name) for name in CHANNELS).alias("spread %"),
        pl.mean_horizontal(pl.col(CHANNELS).abs()).mean().alias("mean error %"),
    )
    print_table(table.to_dicts())

    noisy, shared = pl.col("ε") < NO_NOISE, ["bias %", "spread %", "time, times unprotected"]
    by_k = plot_lines(
        table.filter(~noisy), "k %", ["distance", "classes", "AUROC", *shared], "method"
    )
    save_chart(by_k, out / "attribution-k.svg")
    by_epsilon = plot_lines(table.filter(noisy, pl.col("k %") == 0), "ε", shared, "method")
    save_chart(by_epsilon, out / "attribution-epsilon.svg")
    both = table.filter(noisy, method=PRINTED).with_columns(k=pl.format("k = {}%", "k %"))
    save_chart(
        plot_lines(both, "ε", ["mean error %", shared[2]], "k"), out / "attribution-both.svg"
    )


if __name__ == "__main__":
    run_study(run_attribution_study)
