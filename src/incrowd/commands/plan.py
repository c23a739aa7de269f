"""`incrowd.plan`: the ε that a population allows, and the population that an ε needs."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from incrowd import progress
from incrowd.blocks import Block, TextTable
from incrowd.commands import output
from incrowd.commands.options import Argument, Columns, Data, OutputPath, SchemaSource, Tables
from incrowd.commands.refresh_plan import RefreshPlan, plan_refreshes
from incrowd.commands.results import Result
from incrowd.commands.signatures import command
from incrowd.core.budget import DEFAULT_DELTA, Budget
from incrowd.errors import (
    UserError,
    require_columns,
    require_companions,
    require_keywords,
    require_range,
)
from incrowd.evaluation.planning import forecast
from incrowd.evaluation.planning.forecast import EPSILON_SEARCH_RANGE, ERROR_MODELS
from incrowd.release.guarantee import Guarantee
from incrowd.spec.formula import MAX_TERMS, parse_formula
from incrowd.spec.glm import check_family
from incrowd.synthesis.context import SynthesisConfig
from incrowd.synthesis.pipeline import validate_config

if TYPE_CHECKING:
    from incrowd.evaluation.planning.sweep import TrialPoint

MAX_COLUMNS, MAX_TRIALS, MAX_EPSILONS = 1000, 100, 20
_CURVE_SIZES = (1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000)
_HEADINGS = {
    "epsilon_needed": "ε needed",
    "people_needed": "people needed",
    "error": "privacy error",
    "sampling_error": "sampling error",
}
_INTERNAL = (
    "Internal: these figures come from real rows and have no privacy guarantee. Nothing was "
    "charged. An ε chosen from them can itself say a little about the data."
)


class ForecastOptions(TypedDict, total=False):
    """The options of a plan without data.

    Args:
        people: Without data, the number of people.
        epsilon: Without data, the ε that you can spend.
        precision: Without data, the error that noise may add to an effect. Default: 0.02.
        columns: Without data, the number of columns. Default: 10.
        terms: Without data, the number of coefficients, with the intercept.
        rate: Without data, the fraction of ones in a logit's outcome. Default: 0.15.
    """

    people: int | None
    epsilon: float | None
    precision: float | None
    columns: int | None
    terms: int | None
    rate: float | None


class PlanOptions(ForecastOptions, total=False):
    """Adds the options of a plan with data.

    Args:
        target: With data, judge by how well this column is predicted.
        goal: With data, the maximum loss of utility.
        epsilons: With data, the values of ε to try. Default: 0.1,0.3,1,3,10.
        trials: With data, the number of runs at each ε and size. Default: 3.
        method: With data, the synthesizer: marginal or gan.
        drop: With data, columns to leave out.
        time: With data, the time column of a panel.
    """

    target: str | None
    goal: float | None
    epsilons: str | Sequence[float] | None
    trials: int | None
    method: str | None
    drop: Columns
    schema: SchemaSource
    person: str | None
    time: str | None
    encoding: str | None
    table: Tables


@dataclass(frozen=True, repr=False)
class Forecast(Result):
    config: forecast.ForecastConfig
    people: int | None
    epsilon: float | None
    precision: float
    methods: dict[str, forecast.MethodForecast]
    curve: dict[int, dict[str, float | None]]  # the ε needed, by number of people and method
    report: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        inputs = {"people": self.people, "epsilon": self.epsilon, "precision": self.precision}
        curve = [{"people": size, "epsilon": row} for size, row in self.curve.items()]
        return inputs | asdict(self.config) | {"methods": self.methods, "curve": curve}

    def blocks(self) -> list[Block]:
        bars = [[float(size), *map(_draw_bar, row.values())] for size, row in self.curve.items()]
        return [
            *self._describe_answer(),
            "More people allow the same precision at a smaller ε. The ε for an error of "
            f"{self.precision:g}, with bars on a log scale:",
            TextTable(["people", *self.methods], bars),
            *self._explain_errors(),
            *([f"Chart: {self.report}"] if self.report else []),
        ]

    def render_page(self) -> str:
        from incrowd.reporting.plan import make_population_chart, render_plan_page

        chart = make_population_chart(self.to_dict()["curve"], self.precision)
        blocks = self._describe_answer() + self._explain_errors()
        return render_plan_page("Planning a release", chart, blocks, internal=False)

    def _describe_answer(self) -> list[Block]:
        config = self.config
        outcome = f" (a logit, with {config.rate:.1%} ones)" if config.rate else ""
        inputs = [f"{self.people:,} people"] if self.people else []
        inputs += [f"ε = {self.epsilon:g}"] if self.epsilon else []
        summary = (
            f"For {', '.join([*inputs, f'δ = {config.delta:g}'])}; {config.columns} columns, or "
            f"{config.terms} model terms{outcome}. "
            f"The goal is a privacy error of {self.precision:g}."
        )
        keys = [key for key in _HEADINGS if key in self.methods["regress"]]
        rows = [[name, *map(_round_cell, map(m.get, keys))] for name, m in self.methods.items()]
        return [
            summary,
            *([TextTable(["", *map(_HEADINGS.__getitem__, keys)], rows)] if keys else []),
        ]

    def _explain_errors(self) -> list[Block]:
        errors = "\n".join(f"For {model.name}: {model.effect}." for model in ERROR_MODELS)
        epsilon = self.epsilon or self.methods["regress"].get("epsilon_needed") or 1.0
        return [
            f"A privacy error is the standard error that noise adds to one effect.\n{errors}\n"
            "Forecasts for synthetic tables are rough. Given a table, plan measures instead.",
            " ".join(Guarantee(float(f"{epsilon:.3g}"), self.config.delta).explain_epsilon()),
        ]


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    measure: str
    meaning: str
    goal: float
    delta: float
    points: list[TrialPoint]  # the largest number of people first
    smallest: dict[int, float | None]  # by number of people, the smallest ε that meets the goal
    report: Path | None = None

    @property
    def epsilon(self) -> float | None:
        return self.smallest[self.points[0].people]

    def to_dict(self) -> dict[str, Any]:
        scalars = {name: getattr(self, name) for name in ("measure", "goal", "epsilon", "delta")}
        sizes = [{"people": size, "epsilon": epsilon} for size, epsilon in self.smallest.items()]
        return {
            "internal": _INTERNAL,
            **scalars,
            "sizes": sizes,
            "points": [*map(asdict, self.points)],
        }

    def blocks(self) -> list[Block]:
        cells = {
            (p.epsilon, p.people): f"{p.loss:.3g}" if math.isfinite(p.loss) else "refused"
            for p in self.points
        }
        rows = [
            [f"{epsilon:g}", *(cells.get((epsilon, size), "") for size in self.smallest)]
            for epsilon in sorted({point.epsilon for point in self.points})
        ]
        rows.append(["smallest ε", *(f"{e:g}" if e else "none" for e in self.smallest.values())])
        goal = f"the goal of {self.goal:g} with {self.points[0].people:,} people"
        return [
            f"The smallest ε that meets {goal} is {self.epsilon:g}."
            if self.epsilon
            else f"No ε tried meets {goal}. Try a looser `goal=`, a schema or fewer columns.",
            TextTable(["ε", *(f"{size:,} people" for size in self.smallest)], rows),
            f"{self.measure} is {self.meaning}; each figure is the median of its trials.",
            *(
                [" ".join(Guarantee(self.epsilon, self.delta).explain_epsilon())]
                if self.epsilon
                else []
            ),
            _INTERNAL + (f"\nChart: {self.report}" if self.report else ""),
        ]

    def render_page(self) -> str:
        from incrowd.reporting.plan import make_utility_chart, render_plan_page

        chart = make_utility_chart(self.to_dict()["points"], self.measure, self.goal)
        return render_plan_page("Choosing ε for this table", chart, self.blocks(), internal=True)


@command
def plan(
    data: Argument[Data] = None,
    *,
    model: str | None = None,
    family: str | None = None,
    refreshes: int | None = None,
    cap: float | None = None,
    dataset: str | None = None,
    delta: float | None = None,
    out: OutputPath = None,
    force: bool = False,
    **options: Unpack[PlanOptions],
) -> Forecast | Sweep | RefreshPlan:
    """Find the ε that a number of people allows, or the people that an ε needs.

    It costs no privacy. Without data it forecasts from the accountant; with data it runs trials on
    the real rows, whose figures are internal. With `refreshes=` it divides a cap among equal jobs.

    Args:
        data: A table to try several ε on.
        model: The regression formula.
        refreshes: Give the ε of each of this many equal jobs under a cap.
        cap: With `refreshes=`, the total ε. By default, the cap of `dataset=`.
        dataset: With `refreshes=`, the data set in the ledger, whose spending so far counts.
        out: A directory for a page with charts.
    """
    require_keywords("plan", options, PlanOptions)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    delta = DEFAULT_DELTA if delta is None else delta
    require_companions(
        (cap is not None, "`cap=`", refreshes is not None, "`refreshes=`"),
        (dataset, "`dataset=`", refreshes is not None, "`refreshes=`"),
    )
    if refreshes is not None:
        if given or any(value is not None for value in (data, model, family, out)):
            raise UserError(
                "`refreshes=` takes only `cap=`, `dataset=` and `delta=`, and no table."
            )
        return plan_refreshes(refreshes, cap, dataset, Budget(1, delta).delta)
    for name, value in given.items():
        if (name in ForecastOptions.__annotations__) != (data is None):
            need = "needs a table, DATA" if data is None else "is for a plan without data"
            raise UserError(f"`{name}=` {need}. The help of `plan` lists both kinds.")
        if name in ("precision", "goal") and not 0 < value < math.inf:
            raise UserError(f"`{name}=` must be a positive number, not {value:g}.")
    if out is not None:
        output.validate_output_directory(Path(out), force, [data, given.get("schema")])
    shared = model, family, delta
    result = _run_forecast(*shared, given) if data is None else _run_sweep(data, *shared, given)
    if out is None:
        return result
    with output.write_directory_atomically(Path(out), force, is_internal=data is not None) as draft:
        output.save_report(draft, result.render_page(), result.to_dict())
    return replace(result, report=Path(out, "report.html"))


def _run_forecast(
    model: str | None, family: str | None, delta: float, options: dict[str, Any]
) -> Forecast:
    check_family(family)
    is_logit, rate = family in (None, "logit"), options.get("rate", 0.15)
    if "rate" in options and not (is_logit and 0 < rate < 1):
        raise UserError(
            "`rate=` is the fraction of ones in a logit's outcome: above 0 and below 1."
        )
    for name, (low, high) in {
        "people": (1, forecast.POPULATION_RANGE[1]),
        "epsilon": EPSILON_SEARCH_RANGE,
        "columns": (2, MAX_COLUMNS),
        "terms": (1, MAX_TERMS),
    }.items():
        require_range(options.get(name, low), low, high, f"`{name}=`")
    formula = forecast.parse_formula_without_data(model) if model else None
    terms = options.get("terms", len(formula.terms) if formula else options.get("columns", 10))
    columns = options.get("columns", max(2, len(formula.columns) if formula else terms))
    config = forecast.ForecastConfig(columns, terms, rate if is_logit else None, delta)
    people, epsilon = options.get("people"), options.get("epsilon")
    precision = options.get("precision", 0.02)
    methods = {m.name: m.forecast(config, people, epsilon, precision) for m in ERROR_MODELS}
    curve = {
        size: {m.name: m.solve_epsilon(config, size, precision) for m in ERROR_MODELS}
        for size in _CURVE_SIZES
    }
    return Forecast(config, people, epsilon, precision, methods, curve)


def _run_sweep(
    data: Data, model: str | None, family: str | None, delta: float, options: dict[str, Any]
) -> Sweep:
    # A forecast does not wait for the readers and the models to load.
    from incrowd.commands.runner import load_schema, parse_columns
    from incrowd.evaluation.planning.sweep import EpsilonSweep, find_smallest_epsilon
    from incrowd.io.read import read_table

    epsilons = _parse_epsilons(options.get("epsilons", (0.1, 0.3, 1, 3, 10)), delta)
    schema, trial_count = load_schema(options.get("schema")), options.get("trials", 3)
    table = read_table(data, table=options.get("table"), encoding=options.get("encoding"))
    require_range(trial_count, 1, MAX_TRIALS, "`trials=`")
    for name in ("person", "time", "target"):
        require_columns([options.get(name)], table.columns, f"`{name}=`")
    person, time, target = map(options.get, ("person", "time", "target"))
    unused = {person, *parse_columns(options.get("drop"), table.columns, "`drop=`")}
    outcomes = parse_formula(model, table.columns, person).outcome_columns if model else ()
    columns = tuple(name for name in table.columns if name not in unused)
    targets, method = (target,) if target else outcomes, options.get("method", "marginal")
    # Only `share` itself tests for repeating identifiers.
    config = SynthesisConfig(
        columns, targets, model, family, time, method=method, one_row_per_person=True
    )
    validate_config(config, schema, person)
    with progress.show_progress():
        sweep = EpsilonSweep(table, config, schema, person, delta, trial_count)
        goal = options.get("goal", sweep.loss.default_goal)
        curves = sweep.measure_curves(epsilons, goal)
    points = [point for curve in curves.values() for point in curve]
    smallest = {size: find_smallest_epsilon(curve, goal) for size, curve in curves.items()}
    return Sweep(sweep.loss.name, sweep.loss.meaning, goal, delta, points, smallest)


def _parse_epsilons(epsilons: str | Sequence[float], delta: float) -> list[float]:
    try:
        grid = set(map(float, epsilons.split(",") if isinstance(epsilons, str) else epsilons))
    except ValueError:
        grid = set()
    if not 1 <= len(grid) <= MAX_EPSILONS:
        raise UserError(f"`epsilons=` must list 1 to {MAX_EPSILONS} numbers, such as 0.3,1,3.")
    return [Budget(epsilon, delta).epsilon for epsilon in sorted(grid)]


def _round_cell(value: object) -> float | str:
    return "out of reach" if value is None else float(f"{value:.3g}")


def _draw_bar(epsilon: float | None) -> str:
    if epsilon is None:
        return f"over {EPSILON_SEARCH_RANGE[1]:,.0f}"
    length = 1 + round(2.5 * math.log10(epsilon / EPSILON_SEARCH_RANGE[0]))
    return f"{'█' * length} ε={epsilon:.2g}"
