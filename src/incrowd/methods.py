"""The registry of protection methods. `mask`, `audit` and `compare` find every method here."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import polars as pl

from incrowd.core.backends.local import LocalBackend
from incrowd.core.budget import DEFAULT_DELTA, Budget
from incrowd.core.mechanisms import ExactNoise
from incrowd.core.session import PrivateSession
from incrowd.errors import UserError, require_choice, require_columns
from incrowd.io.table import Table
from incrowd.masking.copula import apply_copula
from incrowd.masking.mondrian import apply_mondrian, parse_class_size
from incrowd.masking.noise import add_noise
from incrowd.masking.swap import swap_cells
from incrowd.spec.schema import Schema
from incrowd.synthesis.context import SynthesisConfig

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Task:
    """A typed frame to protect. A mask changes only `columns`; a synthesizer redraws them all."""

    frame: pl.DataFrame
    columns: tuple[str, ...]
    rng: np.random.Generator
    person: str | None = None
    targets: tuple[str, ...] = ()
    schema: Schema = field(default_factory=Schema)

    @property
    def facts(self) -> pl.DataFrame:
        """The frame without the column that says whose row it is."""
        return pl.DataFrame([column for column in self.frame if column.name != self.person])


@dataclass(frozen=True)
class Method:
    """Only a mask's output may be written: the other kinds are run for experiments alone."""

    name: str
    kind: Literal["mask", "private", "baseline"]
    protect: Callable[..., pl.DataFrame]  # (task, **options)
    defaults: Options = field(default_factory=dict)  # every option that it takes
    strengths: tuple[Options, ...] = ({},)  # the settings that `compare` tries
    effort: Literal["light", "heavy", "very heavy"] = "light"  # sets how often it is rerun
    needs: str | None = None  # a module that only an extra installs
    reads: Literal["a column", "its columns", "the table"] = "the table"  # at one time
    moves_cells: bool = False  # it never reads a value, so it is given the unparsed cells

    @property
    def is_installed(self) -> bool:
        return self.needs is None or find_spec(self.needs) is not None

    def parse_strength(self, text: str) -> Options:
        """The option that `strengths` varies, set to the number in `text`."""
        if not self.strengths[0]:
            raise UserError(f"{self.name} has no strength to set. Give its name alone.")
        try:
            return {next(iter(self.strengths[0])): float(text)}
        except ValueError as error:
            raise UserError(f"{self.name}'s strength must be a number, not {text!r}.") from error

    def setting(self, given: Options) -> Setting:
        chosen = {name: value for name, value in given.items() if _is_given(value)}
        if unknown := [name for name in chosen if name not in self.defaults]:
            accepted = ", ".join(f"`{name}=`" for name in self.defaults) or "no options"
            raise UserError(f"`{unknown[0]}=` does not apply to {self.name}: it takes {accepted}.")
        if self.kind == "private" and "epsilon" not in chosen:
            raise UserError(f"The method {self.name} needs `epsilon=`. Try 1.")
        if not self.is_installed:
            raise UserError(
                f"The method {self.name} needs Python 3.14 and JAX: pip install 'incrowd[gan]'."
            )
        return Setting(self, chosen)


@dataclass(frozen=True)
class Setting:
    """A method at one strength."""

    method: Method
    chosen: Options

    @property
    def options(self) -> dict[str, Any]:
        return {**self.method.defaults, **self.chosen}

    @property
    def epsilon(self) -> float | None:
        return self.options["epsilon"] if self.method.kind == "private" else None

    @property
    def label(self) -> str:
        shown = {n: v for n, v in self.options.items() if _is_given(v) and n != "delta"}
        parts = (f"{n}={v:g}" if isinstance(v, float) else f"{n}={v}" for n, v in shown.items())
        return " ".join([self.method.name, *parts]).replace("epsilon", "ε")

    def protect(self, task: Task) -> pl.DataFrame:
        return self.method.protect(task, **self.options)


METHODS: dict[str, Method] = {}


def register(method: Method) -> None:
    METHODS[method.name] = method


def get_method(name: str, option: str = "`method=`") -> Method:
    require_choice(name, METHODS, option)
    return METHODS[name]


def get_class_rules(task: Task, options: Options) -> tuple[int, dict[str, int]]:
    """The rows that each class needs, and the distinct values that it needs of some columns."""
    k = parse_class_size(options["k"], task.frame.height)
    min_distinct = {task.person: k} if task.person else {}
    sensitive, diversity = options.get("sensitive"), options.get("l_diversity")
    if sensitive is not None or diversity is not None:
        if sensitive is None or diversity is None or diversity < 1:
            raise UserError("l-diversity needs `sensitive=COL` and an `l_diversity=` of 1 or more.")
        require_columns([sensitive], task.frame.columns, "`sensitive=`")
        if sensitive in task.columns:
            raise UserError(f"{sensitive!r} is `sensitive=`, so it cannot also be in `columns=`.")
        min_distinct[sensitive] = diversity
    return k, min_distinct


def run_trial_release(
    rows: pl.DataFrame, person: str | None, config: SynthesisConfig, schema: Schema, budget: Budget
) -> pl.DataFrame:
    """What `share` would make of `rows`. It is charged to no ledger, so must never be released."""
    from incrowd.synthesis.pipeline import synthesize

    with closing(LocalBackend(Table.of(rows), person)) as backend:
        session = PrivateSession(backend, budget, ExactNoise())
        synthesis = synthesize(session, config, schema)
    return synthesis.generator.sample(synthesis.rows, session.rng)


def _is_given(value: Any) -> bool:
    return value is not None and value is not False


def _run_mondrian(task: Task, ranges: bool, **rules: Any) -> pl.DataFrame:
    return apply_mondrian(task.frame, task.columns, *get_class_rules(task, rules), ranges)


def _mask_columns(mask: Callable[..., pl.Series], task: Task, **options: Any) -> pl.DataFrame:
    masked = [mask(task.frame[name], **options, rng=task.rng) for name in task.columns]
    return task.frame.with_columns(masked)


def _run_copula(task: Task) -> pl.DataFrame:
    return task.frame.with_columns(apply_copula(task.facts, task.columns, task.rng))


def _synthesize(method: str, task: Task, epsilon: float, delta: float) -> pl.DataFrame:
    columns = tuple(task.facts.columns)
    config = SynthesisConfig(
        columns, task.targets, method=method, one_row_per_person=task.person is None
    )
    return run_trial_release(task.frame, task.person, config, task.schema, Budget(epsilon, delta))


def _plain_gan(task: Task) -> pl.DataFrame:
    from incrowd.evaluation.exact import ExactSession
    from incrowd.synthesis.gan import require_extra

    require_extra()
    from incrowd.synthesis.gan.fit import fit_plain_gan

    with closing(LocalBackend(Table.of(task.facts))) as backend:
        generator = fit_plain_gan(ExactSession(backend), task.facts, task.schema, task.rng)
    return generator.sample(task.frame.height, task.rng)


def _make_strengths(option: str, *values: float) -> tuple[Options, ...]:
    return tuple({option: value} for value in values)


def _make_synthesizer(name: str, *epsilons: float, **traits: Any) -> Method:
    defaults = {"epsilon": None, "delta": DEFAULT_DELTA}
    strengths = _make_strengths("epsilon", *epsilons)
    return Method(name, "private", partial(_synthesize, name), defaults, strengths, **traits)


for _method in (
    Method("real", "baseline", lambda task: task.frame),
    Method(
        "mondrian",
        "mask",
        _run_mondrian,
        {"k": 10, "ranges": False, "l_diversity": None, "sensitive": None},
        _make_strengths("k", 2, 10, 50),
        reads="its columns",
    ),
    Method(
        "swap",
        "mask",
        partial(_mask_columns, swap_cells),
        {"rate": 0.2},
        _make_strengths("rate", 0.05, 0.2, 0.5),
        reads="a column",
        moves_cells=True,
    ),
    Method(
        "noise",
        "mask",
        partial(_mask_columns, add_noise),
        {"sigma": 0.5, "rate": None},
        _make_strengths("sigma", 0.1, 0.5, 1),
        reads="a column",
    ),
    Method("copula", "mask", _run_copula),
    _make_synthesizer("marginal", 0.5, 1, 3, 10, effort="heavy"),
    _make_synthesizer("gan", 3, 10, effort="very heavy", needs="dp_accounting"),
    Method("plain-gan", "baseline", _plain_gan, effort="very heavy", needs="dp_accounting"),
):
    register(_method)
