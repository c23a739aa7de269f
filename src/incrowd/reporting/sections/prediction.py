"""How well a model trained on the protected table predicts real customers."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import altair as alt

from incrowd.blocks import Block, Heading, TextTable, format_value
from incrowd.evaluation.prediction.comparison import LEAKAGE_SKILL, Prediction, PredictorFit
from incrowd.evaluation.prediction.target import ROC_FALSE_POSITIVE_RATES, PredictionScores
from incrowd.reporting import charts, document
from incrowd.reporting.document import Finding, Section, Thresholds, format_number, render_note
from incrowd.reporting.inputs import HoldoutSplit

SKILL_KEPT = Thresholds(0.85, 0.6)  # as a share of the real data's skill
_MAX_LISTED_COLUMNS, _MAX_CONFUSION_CLASSES = 8, 6


def get_model_name(model: str, prediction: Prediction) -> str:
    """Any name but those of the three models is the baseline's."""
    if prediction.target.classes:
        linear, baseline = "Logistic regression", "Always the majority class"
    else:
        linear, baseline = "Linear regression", "Always the mean"
    names = {"linear": linear, "forest": "Random forest", "network": "Neural network"}
    return names.get(model, baseline)


def build_prediction_section(prediction: Prediction, label: str, split: HoldoutSplit) -> Section:
    target, findings = prediction.target, [_grade_skill(prediction, label, split)]
    if prediction.leaking_columns:
        findings.append(_describe_leakage(prediction))
    positive = target.classes[target.positive] if target.classes else None
    scope = f"Tested on {len(prediction.outcomes):,} real rows."
    if target.classes:
        scope += (
            f" Lift and curves are for finding {target.name} = {positive}, which is "
            f"{prediction.outcomes.mean():.1%} of them."
        )
    score_rows = [
        {"Model": "" if source == label else name, "Trained on": source and f"{source} rows"}
        | _format_scores(scores)
        for name, source, scores in _list_scores(prediction, label)
    ]
    has_few_classes = 0 < len(target.classes) <= _MAX_CONFUSION_CLASSES
    html = document.join_blocks(
        document.render_callout(split.origin) if split.origin else None,
        findings[0].text,
        *(document.render_callout(finding.text, finding.grade) for finding in findings[1:]),
        TextTable.from_records(score_rows),
        render_note(
            f"{scope} Good keeps {SKILL_KEPT.good:.0%} of the real rows' gain over guessing, and "
            f"poor keeps under {SKILL_KEPT.fair:.0%}."
        ),
        _plot_roc_curves(prediction, label) if target.classes else None,
        _tabulate_confusion(prediction, label) if has_few_classes else None,
        *_tabulate_models(prediction, label),
    )
    data = {
        "target": target.name,
        "classes": target.classes,
        "positive": positive,
        "test_rows": len(prediction.outcomes),
        "kept": prediction.kept,
        "baseline": _serialize_scores(prediction.baseline),
        "real": {model: _serialize_fit(fit) for model, fit in prediction.real.items()},
        "protected": {model: _serialize_fit(fit) for model, fit in prediction.protected.items()},
        "tested_on_protected": {
            model: _serialize_scores(scores) for model, scores in prediction.on_protected.items()
        },
        "skill_alone": prediction.column_skills,
        "giveaways": prediction.leaking_columns,
        "is_held_out": split.is_held_out,
    }
    return Section(findings[0].topic, html, {"prediction": [data]}, findings)


def _grade_skill(prediction: Prediction, label: str, split: HoldoutSplit) -> Finding:
    topic, (real, protected) = f"Predicting {prediction.target.name}", prediction.best
    metric, baseline = ("an AUC", 0.5) if prediction.target.classes else ("an R²", 0)
    text = (
        f"The best model trained on {label.lower()} rows has {metric} of {protected.headline:.3f} "
        f"on real ones, against {real.headline:.3f} from real rows and {baseline} from guessing."
    )
    if prediction.kept is None:
        return Finding(topic, "unknown", f"{text} That is too near guessing to judge by.")
    text += f" Three models keep {min(prediction.kept, 1):.0%} of the gain over guessing."
    return split.qualify_finding(Finding(topic, SKILL_KEPT.grade(prediction.kept), text))


def _describe_leakage(prediction: Prediction) -> Finding:
    target, skill = prediction.target, prediction.column_skills[prediction.leaking_columns[0]]
    score = f"AUC {(1 + skill) / 2:.2f}" if target.classes else f"R² {skill:.2f}"
    degree = "almost perfectly" if skill >= LEAKAGE_SKILL else "far better than any other column"
    text = (
        f"{' or '.join(prediction.leaking_columns)} alone predicts {target.name} {degree} "
        f"({score}). If it is known only after the outcome, these scores mislead: leave it out "
        "with `drop=`."
    )
    return Finding(f"A giveaway of {target.name}", "fair", text)


def _serialize_fit(fit: PredictorFit) -> dict[str, Any]:
    return _serialize_scores(fit.scores) | {"importance": fit.importance, "settings": fit.settings}


def _serialize_scores(scores: PredictionScores) -> dict[str, Any]:
    return {name: value for name, value in asdict(scores).items() if value is not None}


def _format_scores(scores: PredictionScores) -> dict[str, object]:
    lift = {"Top-decile lift": format_number(scores.top_decile_lift)}
    if scores.auc is None:
        return {"R²": f"{scores.headline:.3f}", "Mean error": scores.mean_error, **lift}
    accuracy = document.format_percent(scores.accuracy)
    return {"AUC": format_number(scores.auc, ".3f"), "Accuracy": accuracy, **lift}


def _list_scores(prediction: Prediction, label: str) -> Iterator[tuple[str, str, PredictionScores]]:
    """Each fit's model name, training table and scores; last the baseline's, with no table."""
    for model, fit in prediction.real.items():
        yield get_model_name(model, prediction), "Real", fit.scores
        yield get_model_name(model, prediction), label, prediction.protected[model].scores
    yield get_model_name("baseline", prediction), "", prediction.baseline


def _plot_roc_curves(prediction: Prediction, label: str) -> str:
    curves: dict[str, dict[str, Any]] = {}
    for name, source, scores in _list_scores(prediction, label):
        points = [(0, 0), *zip(ROC_FALSE_POSITIVE_RATES, scores.roc or (), strict=True)]
        curves.setdefault(name, {})[source or "Guessing"] = points
    _, baseline = curves.popitem()
    axis = {"format": "%", "tickCount": 2}
    x, y = alt.X("x:Q", title="False alarms", axis=axis), alt.Y("y:Q", title="Found", axis=axis)
    figures = []
    for name, series in curves.items():
        chart = charts.plot_series(series | baseline, x, y, baseline="Guessing")
        chart = chart.properties(width=charts.THIRD - 10, height=170)
        figures.append(charts.render_figure(chart, title=f"ROC curve: {name}"))
    legend = charts.render_legend(["Real", label], baseline="Guessing")
    return document.join_blocks(legend, document.render_grid(figures, narrow=True))


def _tabulate_confusion(prediction: Prediction, label: str) -> str:
    classes, matrices = prediction.target.classes, []
    for model, source, scores in _list_scores(prediction, label):
        counts = zip(classes, scores.confusion or (), strict=True)
        rows = [(f"Really {name}", *row) for name, row in counts]
        table = TextTable(["", *(f"Called {name}" for name in classes)], rows)
        caption = f"{model}, from {source.lower()} rows" if source else model
        matrices.append(document.join_blocks(table, render_note(caption)))
    return document.render_details("Confusion matrices", document.render_grid(matrices))


def _tabulate_models(prediction: Prediction, label: str) -> Iterator[Block]:
    """Feature importance, then the scores on protected rows and the tuned settings, if any."""
    fits = {
        get_model_name(model, prediction): (fit, prediction.protected[model])
        for model, fit in prediction.real.items()
    }
    columns = sorted(
        prediction.column_skills,
        key=lambda column: -sum(fit.importance[column] for pair in fits.values() for fit in pair),
    )
    importances = [
        (column, *(" → ".join(f"{f.importance[column]:.0%}" for f in p) for p in fits.values()))
        for column in columns[:_MAX_LISTED_COLUMNS]
    ]
    yield Heading("What the models rely on")
    yield TextTable([f"Real → {label.lower()}", *fits], importances)
    yield render_note("Each column's share of how far predictions move when it is shuffled.")
    if prediction.on_protected:
        yield Heading(f"Tested on {label.lower()} rows instead")
        yield TextTable.from_records(
            {"Model": get_model_name(model, prediction)} | _format_scores(scores)
            for model, scores in prediction.on_protected.items()
        )
        yield render_note(
            "Trained on four fifths of the protected table and tested on the rest. A recipient "
            "sees these scores, but they say little of how a model does on real customers."
        )
    if settings := [
        (model, f"{source} rows", ", ".join(map(_format_setting, fit.settings.items())))
        for model, pair in fits.items()
        for source, fit in zip(("Real", label), pair, strict=True)
        if fit.settings
    ]:
        yield Heading("Tuned settings")
        yield TextTable(["Model", "Tuned on", "Settings"], settings)


def _format_setting(setting: tuple[str, object]) -> str:
    return f"{setting[0]} = {format_value(setting[1], missing='no limit')}"
