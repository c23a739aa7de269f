"""The sections that `share` and `evaluate` both show, and the finished report."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from incrowd import __version__, progress
from incrowd.errors import UserError
from incrowd.evaluation.attacks.risk import measure_risk
from incrowd.evaluation.histories import (
    MAX_PANEL_PERIODS,
    HistoryColumns,
    has_short_histories,
    is_regular_panel,
)
from incrowd.evaluation.prediction.comparison import compare_prediction
from incrowd.evaluation.prediction.target import Target
from incrowd.reporting.document import Finding, Section, render_callout, render_page
from incrowd.reporting.inputs import AttackConfig, ReportInput
from incrowd.reporting.sections import risk
from incrowd.reporting.sections.coefficients import build_coefficient_section
from incrowd.reporting.sections.columns import build_column_section
from incrowd.reporting.sections.histories import HistoryPair
from incrowd.reporting.sections.pairs import build_pair_section
from incrowd.reporting.sections.prediction import build_prediction_section
from incrowd.reporting.sections.profit import build_profit_section
from incrowd.reporting.sections.realism import build_detection_section, build_impossible_section
from incrowd.reporting.sections.rules import build_rule_section
from incrowd.reporting.sections.segments import build_lift_section, build_segment_section
from incrowd.reporting.sections.verdict import build_verdict_section

FORMAT_VERSION = 1
_MIN_PERIOD_ROWS = 50  # in a log; with fewer, totals by period show only sampling error
MAX_TARGETS, MAX_PREDICTORS = 5, 150


def render_report(
    title: str, sections: Sequence[Section], inputs: ReportInput
) -> tuple[str, dict[str, Any]]:
    """The page and the content of report.json, with the verdict first."""
    sections = [build_verdict_section(sections, inputs), *sections]
    data: dict[str, Any] = {"format_version": FORMAT_VERSION, "incrowd": __version__}
    data["internal"] = "Contains real figures. Do not send it with the data."
    for section in sections:
        for key, value in section.data.items():
            data[key] = [*data.get(key, []), *value] if isinstance(value, list) else value
    return render_page(title, sections, internal=True), data


def build_utility_sections(inputs: ReportInput) -> list[Section]:
    config, label, person = inputs.config, inputs.label, inputs.person
    frames = [frame.drop(person or [], strict=False) for frame in inputs.frames]
    sections = try_build("Columns", build_column_section, *frames, label)
    sections += try_build("Associations", build_pair_section, *frames, label)
    sections += try_build("Detection", build_detection_section, *inputs.frames, person, label)
    sections += try_build("Impossible rows", build_impossible_section, *frames, label)
    targets = [name for name in config.targets if name in frames[0].columns]
    # They are built before the predictions, which may have to wait for the holdout validation.
    segments = try_build("Segments", build_segment_section, *frames, targets, label)
    for name in config.targets[:MAX_TARGETS]:
        sections += try_build(f"Predicting {name}", _build_target_sections, name, inputs)
    if model := inputs.model or config.model:
        arguments = *inputs.frames, model, config.family, person, label
        sections += try_build("The model", build_coefficient_section, *arguments)
    sections += segments
    arms = config.treatment, config.control
    sections += try_build("Lifts", build_lift_section, *frames, *arms, targets, label)
    sections += try_build("Rules", build_rule_section, *inputs.frames, inputs.schema, label)
    if person and config.time:
        sections += try_build("Over time", _build_time_sections, inputs, person, config.time)
    return sections


def build_risk_sections(inputs: ReportInput, attack: AttackConfig) -> list[Section]:
    return try_build(risk.TITLE, _build_attack_section, inputs, attack)


def try_build(
    title: str, build: Callable[..., Section | list[Section] | None], *arguments: object
) -> list[Section]:
    """The sections that `build` returns, or one that gives the reason for its `UserError`."""
    progress.report_progress(f"Writing the report: {title}")
    try:
        built = build(*arguments)
    except UserError as error:
        finding = Finding(title, "unknown", str(error))
        return [Section(title, render_callout(finding.text), findings=[finding])]
    return [built] if isinstance(built, Section) else built or []


def _build_attack_section(inputs: ReportInput, attack: AttackConfig) -> Section:
    split = inputs.get_split()
    real, protected = (split.real, split.protected) if split.is_held_out else inputs.frames
    sensitive = attack.sensitive or set(inputs.config.targets) - {*attack.known, inputs.person}
    measured = measure_risk(
        real,
        attack.published or protected,
        split.holdout if split.is_held_out else None,
        reference=attack.reference,
        sensitive=[name for name in real.columns if name in sensitive],
        known=attack.known,
        person=inputs.person,
    )
    return risk.build_risk_section(
        measured, inputs.label, split.origin if split.is_held_out else ""
    )


def _build_target_sections(name: str, inputs: ReportInput) -> list[Section]:
    split, label = inputs.get_split(), inputs.label
    if name not in split.real.columns:
        raise UserError(f"{name!r} is not in the {label.lower()} table.")
    excluded = {*inputs.config.targets, inputs.person}
    prediction = compare_prediction(
        split.real,
        split.protected,
        split.holdout,
        Target.fit(split.real[name], inputs.positive),
        [column for column in split.real.columns if column not in excluded][:MAX_PREDICTORS],
        inputs.person,
        inputs.tune,
        inputs.test_on_protected,
    )
    sections = [build_prediction_section(prediction, label, split)]
    if inputs.prices:
        sections.append(build_profit_section(prediction, inputs.prices, label, split))
    return sections


def _build_time_sections(inputs: ReportInput, person: str, time: str) -> list[Section]:
    """Those of a panel, of a log of events, or of both."""
    real, period = inputs.real, inputs.config.period
    columns = HistoryColumns.choose(real, person, time)
    is_panel = bool(period) or is_regular_panel(real, person, time)
    is_log = not is_panel or bool(
        columns.event and not period and has_short_histories(real, person)
    )
    sections = []
    if is_log and real[time].dtype != pl.String:
        sections = HistoryPair(*inputs.frames, columns, inputs.label).build_sections()
    is_dense = real[time].n_unique() <= min(MAX_PANEL_PERIODS, real.height / _MIN_PERIOD_ROWS)
    if is_panel or is_dense or inputs.series or not sections:
        sections += try_build("Over time", _build_panel_sections, inputs, person, time)
    return sections


def _build_panel_sections(inputs: ReportInput, person: str, time: str) -> list[Section]:
    # Imported here, because SciPy's optimizer and statsmodels are slow to import.
    from incrowd.reporting.sections import panel

    panels = panel.PanelPair(inputs, person, time)
    sections = [panel.build_time_section(panels)]
    sections += try_build("Panel estimators", panel.build_estimator_section, panels)
    return sections + try_build("Impulse responses", panel.build_response_section, panels)
