"""What the protection costs in campaign profit."""

from dataclasses import asdict

import altair as alt
import numpy as np

from incrowd.blocks import TextTable, format_value
from incrowd.evaluation.prediction.comparison import Prediction
from incrowd.evaluation.prediction.profit import (
    PROFIT_BASE,
    Prices,
    compare_profit,
    compute_profit_curve,
)
from incrowd.reporting import charts
from incrowd.reporting.document import (
    Finding,
    Section,
    Thresholds,
    format_bounds,
    join_blocks,
    render_note,
)
from incrowd.reporting.inputs import HoldoutSplit
from incrowd.reporting.sections.prediction import get_model_name

PROFIT_LOST = Thresholds(0.1, 0.35)  # as a share of the real data's profit
_TOPIC = "Campaign profit"


def build_profit_section(
    prediction: Prediction, prices: Prices, label: str, split: HoldoutSplit
) -> Section:
    outcomes = prediction.outcomes
    losses = {
        model: compare_profit(
            outcomes, fit.predictions, prediction.protected[model].predictions, prices
        )
        for model, fit in prediction.real.items()
    }
    best_model, best = max(losses.items(), key=lambda item: item[1].real.profit)
    baseline = PROFIT_BASE * float(prices.compute_gain(outcomes).mean())
    text = (
        f"For every {PROFIT_BASE:,} customers, a campaign aimed with the {label.lower()} table "
        f"earns {format_value(best.protected.profit)}, against {format_value(best.real.profit)} "
        f"with the real one: a loss of {format_value(best.loss)} (95% interval "
        f"{format_bounds(best.low, best.high)})."
    )
    finding = Finding(_TOPIC, "unknown", f"{text} At these prices even real rows earn nothing.")
    if best.real.profit > 0:
        grade = PROFIT_LOST.grade(best.loss / best.real.profit)
        finding = split.qualify_finding(Finding(_TOPIC, grade, text))
    rows: list[tuple[str | float, ...]] = []
    for model, loss in losses.items():
        real, protected = (
            (f"{campaign.contacted:.1%}", campaign.promised, campaign.profit)
            for campaign in (loss.real, loss.protected)
        )
        rows.append((get_model_name(model, prediction), "Real rows", *real, "", ""))
        rows.append(
            ("", f"{label} rows", *protected, loss.loss, format_bounds(loss.low, loss.high))
        )
    rows.append(("Contact everyone", "", "100.0%", "", baseline, "", ""))
    header = ["Model", "Trained on", "Contacted", "Expected", "Earned", "Loss", "95% interval"]
    data = asdict(prices) | {"per": PROFIT_BASE, "everyone": baseline, "best_model": best_model}
    return finding.make_section(
        {"profit": data | {"models": {model: asdict(loss) for model, loss in losses.items()}}},
        _plot_profit(prediction, best_model, prices, label),
        TextTable(header, rows),
        render_note(
            f"A contact costs {prices.cost:g}, and each {prediction.target.name} is worth "
            f"{prices.value:g}. A model contacts those whom it expects to repay the cost, and "
            "customers who are not contacted are taken not to convert. The verdict uses the model "
            f"that earns most from real rows: good is a loss of at most {PROFIT_LOST.good:.0%} of "
            f"that, and poor is over {PROFIT_LOST.fair:.0%}."
        ),
    )


def _plot_profit(prediction: Prediction, model: str, prices: Prices, label: str) -> str:
    shares = np.linspace(0, 1, 51)
    series = {
        name: np.c_[shares, compute_profit_curve(prediction.outcomes, scores, prices, shares)]
        for name, scores in (
            ("Real", prediction.real[model].predictions),
            (label, prediction.protected[model].predictions),
            ("At random", np.zeros(len(prediction.outcomes))),
        )
    }
    x = alt.X("x:Q", title="Customers contacted, likeliest first", axis={"format": "%"})
    y = alt.Y("y:Q", title=f"Profit per {PROFIT_BASE:,} customers")
    chart = charts.plot_series(series, x, y, baseline="At random").properties(width=charts.FULL)
    figure = charts.render_figure(chart, title=get_model_name(model, prediction))
    return join_blocks(charts.render_legend(["Real", label], baseline="At random"), figure)
