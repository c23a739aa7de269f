"""`incrowd.compare`: every method at several strengths, on one privacy-utility frontier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from incrowd import progress
from incrowd.blocks import Block, TextTable
from incrowd.commands import output
from incrowd.commands.mask import read_exact_input, read_weighted_sample
from incrowd.commands.options import Argument, Columns, Data, OutputPath, PythonOnly, ScopeOptions
from incrowd.commands.results import Result
from incrowd.commands.runner import parse_columns
from incrowd.commands.signatures import command
from incrowd.errors import UserError, require_keywords, require_range
from incrowd.evaluation.audit import frontier
from incrowd.evaluation.audit.frontier import FrontierPoint, Measure, ScoreScale
from incrowd.evaluation.exact_input import NOT_A_RELEASE
from incrowd.evaluation.prediction.target import Target
from incrowd.evaluation.rerun import AuditContext
from incrowd.methods import METHODS, Setting, get_method

MIN_PEOPLE, MAX_REPEATS = 200, 100


@dataclass(frozen=True, repr=False)
class Frontier(Result):
    target: str
    scale: ScoreScale
    points: tuple[FrontierPoint, ...]  # the real rows first
    choice: FrontierPoint | None
    recommendation: tuple[str, ...]
    notes: tuple[str, ...]
    out: Path | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "score": self.scale.name,
            "recommended": self.choice and self.choice.setting.label,
            "recommendation": self.recommendation,
            "notes": self.notes,
            "settings": [point.to_dict() for point in self.points],
            "internal": NOT_A_RELEASE,
        }

    def blocks(self) -> list[Block]:
        header = ("setting", self.scale.name, "distance", "risk %", "low", "high", "seconds")
        rows = [
            (
                p.setting.label,
                *(round(p.mean(metric), 3) for metric in ("score", "tvd2")),
                *(round(100 * risk) for risk in (p.risk.risk, p.risk.low, p.risk.high)),
                round(p.mean("seconds"), 2),
            )
            for p in self.points
        ]
        location = [f"The charts are in {self.out / 'report.html'}."] if self.out else []
        return [
            TextTable(header, rows),
            *self.recommendation,
            *self.notes,
            *location,
            NOT_A_RELEASE,
        ]


@command
def compare(
    data: Argument[Data],
    *,
    target: str,
    out: OutputPath = None,
    methods: str | Sequence[str] | None = None,
    sensitive: Columns = None,
    known: Columns = None,
    repeats: int = 3,
    rows: int = 50_000,
    jobs: int | None = None,
    force: bool = False,
    measure: PythonOnly[Measure | None] = None,
    **scope: Unpack[ScopeOptions],
) -> Frontier:
    """Put every method, at several strengths, on one privacy-utility frontier.

    Nothing is released and nothing is charged.

    Args:
        target: The column that users of the data will predict.
        out: A directory for the internal report.
        methods: Only these, each with an optional strength: copula,swap:0.1,marginal:2.
        repeats: The number of splits to run each setting on.
        measure: A function of the real and the protected Polars frames that returns further
            figures by name.
    """
    require_keywords("compare", scope, ScopeOptions)
    require_range(repeats, 1, MAX_REPEATS, "`repeats=`")
    settings, notes = _parse_settings(methods)
    sample, path = read_weighted_sample(data, rows, scope), None if out is None else Path(out)
    if path:
        output.validate_output_directory(path, force, [data, scope.get("schema")])
    source = read_exact_input(sample, scope, target, target)
    task = source.task()
    context = AuditContext(task, source.column_formats, MIN_PEOPLE, "Comparing")
    if task.facts.width < 2:
        raise UserError(f"Comparing needs another column, from which to predict {target!r}.")
    metric = ("AUC", 0.5) if Target.fit(task.frame[target]).classes else ("R²", 0.0)
    sensitive = parse_columns(sensitive, task.facts.columns, "`sensitive=`")
    known = parse_columns(known, task.facts.columns, "`known=`")
    with progress.show_progress():
        experiment = frontier.FrontierExperiment(context, sensitive, known, measure)
        points, refusals = experiment.run(settings, repeats, jobs)
    scale = ScoreScale(*metric, points[0].mean("score"))
    choice, reason = frontier.recommend_private_setting(points, scale)
    masks = [point for point in points if point.setting.method.kind == "mask"]
    advice = (reason, frontier.describe_masks(masks, scale)) if masks else (reason,)
    size_note = (
        f"Each method protected four fifths of {task.frame.height:,} rows (see `rows=`). On more "
        "rows, private methods do better at the same ε."
    )
    result = Frontier(
        target, scale, (*points,), choice, advice, (*notes, *refusals, size_note), path
    )
    if path:
        from incrowd.reporting.frontier import render_frontier_page

        with output.write_directory_atomically(path, force, is_internal=True) as draft:
            output.save_report(draft, render_frontier_page(result.to_dict()), result.to_dict())
    return result


def _parse_settings(methods: str | Sequence[str] | None) -> tuple[list[Setting], list[str]]:
    """What to run, starting with the real rows, and a note on each method that cannot be."""
    names = methods.split(",") if isinstance(methods, str) else methods
    absent = [] if names else [name for name in METHODS if not METHODS[name].is_installed]
    settings = {}
    for entry in ["real", *(names or [name for name in METHODS if name not in absent])]:
        name, _, strength = entry.strip().partition(":")
        method = get_method(name, "Each of `methods=`")
        for options in [method.parse_strength(strength)] if strength else method.strengths:
            setting = method.setting(options)
            settings[setting.label] = setting
    return [*settings.values()], [f"{n} was left out: pip install 'incrowd[gan]'." for n in absent]
