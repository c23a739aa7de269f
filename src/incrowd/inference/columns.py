"""Schema inference: the one driver that estimates what a schema leaves open about columns.

Its stages are types, category names, category counts, numbers and identifiers.

- `infer_columns(...)` runs them all, and gives each column an encoding and a one-way marginal.
- `infer_columns(..., unbinned=names)` is for columns that a model or a mean reads as values.
  A numeric one gets only its entry in `formats`, and a categorical one an encoding as well.
  None is tested for being an identifier, and each stage spends only what its precision needs.
  Those also in `categorical=` get levels even if they are numbers, as C(...) in a formula asks.
- A caller that needs one stage alone calls it: `column_types.infer_types` for formats, and
  `categories.select_category_names` (with `view=` and `caps=`) for labels.

All accept evaluation's `ExactSession`. `noisy_counts.is_significant` defines a non-empty bin.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from incrowd import progress
from incrowd.inference.categories import (
    count_categories,
    list_candidates,
    normalize_numbers,
    select_categories,
    select_labels,
    to_series,
)
from incrowd.inference.column_types import TypeInference, infer_types, needs_inference
from incrowd.inference.decimals import find_rare_decimals
from incrowd.inference.frequent_values import compute_selection_rho
from incrowd.inference.identifiers import find_serial_numbers
from incrowd.inference.noisy_counts import SIGNIFICANT_Z, OneWayMarginal, allocate_budget
from incrowd.inference.numbers import NumericColumn, infer_numbers
from incrowd.inference.open_ended import find_open_ended_levels, read_closed_number
from incrowd.inference.population import PopulationEstimate, require_people
from incrowd.inference.rare_labels import LabelSearch, Vocabulary
from incrowd.inference.session import Session
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.encodings import Categories, Encoding
from incrowd.spec.expressions import number
from incrowd.spec.formula import MAX_TERMS
from incrowd.spec.labels import is_mixed_scale
from incrowd.spec.names import (
    is_code_name,
    is_identifier_name,
    is_year_name,
    suggest_personal_kinds,
)
from incrowd.spec.schema import ColumnSchema, Schema

IDENTIFIER = "an identifier"
TOO_VARIED = "an identifier, free text, or categories that too few people share"
_CATEGORY = ColumnFormat("category")

# Each stage's relative cost, for each column that needs it.
_TYPE_COST, _NAMES_COST, _COUNTS_COST, _HISTOGRAM_COST = 0.5, 3.0, 1.1, 1.5
_RECOUNTED_COST = (
    0.6  # for the counts of a synthesizer, which has a reserve and measures them again
)
# The number of people per standard deviation of noise that suffices for each stage.
_MARK_PRECISION, _NAMES_PRECISION, _COUNTS_PRECISION = 5, 800, 400
_BINNED_TYPE_PRECISION, _UNBINNED_TYPE_PRECISION = 20, 30  # later counts correct the former
# The least part of its limit that the vote on types spends.
_BINNED_TYPE_FRACTION, _RESERVED_TYPE_FRACTION, _UNBINNED_TYPE_FRACTION = 1 / 3, 1 / 8, 1 / 20
_LATER_FRACTION = 0.05  # of the budget that is left: a numeric stage keeps it for the next
_IDENTIFIER_FRACTION = 0.01  # of the whole budget
_UNBINNED_COUNTS_FRACTION = 0.25  # of the budget, as these counts only decide which levels exist
_NAMES_DELTA_FRACTION, _VALUES_DELTA_FRACTION = 0.5, 0.4
# With a reserve: the first selection's part of its stage's budget, and its lowest threshold as a
# fraction of the people; the reserve's part for names, and the columns whose budgets it equals.
_FIRST_NAMES_FRACTION, _FIRST_THRESHOLD = 0.4, 0.01
_NAMES_RESERVE_FRACTION, _RESERVE_COLUMN_COUNT = 0.8, 5
_TYPE_FRACTION, _DECIMALS_FRACTION = 0.12, 0.04  # of the reserve
_SPARSE_WEIGHT = 5  # of the counts and the histogram of a column that few people have
_MIN_TYPE_PRECISION, _SPARSE_TYPE_PRECISION = 14, 12


@dataclass
class InferredColumns:
    formats: dict[str, ColumnFormat] = field(default_factory=dict)  # from the type stage
    encodings: dict[str, Encoding] = field(default_factory=dict)
    margins: dict[str, OneWayMarginal] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # with the reason
    other_fractions: dict[str, float] = field(default_factory=dict)  # rows in unnamed categories


def infer_columns(
    session: Session,
    weights: Mapping[str, float],
    schema: Schema,
    population: PopulationEstimate,
    rho: float,
    delta: float,
    time: str | None = None,
    *,
    unbinned: Collection[str] = (),
    categorical: Collection[str] = (),
    extra_rho: float = 0.0,
) -> InferredColumns:
    """Spend at most `rho` and `delta`, in proportion to `weights`.

    A person may contribute a label for each of their rows to the column `time`. Up to `extra_rho`
    more is spent where selecting further categories or values would recover many rows.
    """
    progress.report_progress("Finding the columns' kinds, ranges and categories")
    stages = _Stages(session.allocate(rho), weights, schema, population, set(unbinned), categorical)
    stages.reserve = session.allocate(extra_rho) if extra_rho else None
    stages.infer_types()
    # Public vocabularies come first, as a column that also holds other text needs selection.
    stages.count_levels([n for n in stages.pending if stages.has_only_words(n)], {})
    stages.infer_sparse_types()
    stages.select_names(delta * _NAMES_DELTA_FRACTION, {time: population.cap} if time else {})
    stages.measure_numbers(delta * _VALUES_DELTA_FRACTION, time)
    stages.drop_identifiers(_IDENTIFIER_FRACTION * session.budget.rho)
    return stages.result


@dataclass
class _Stages:
    session: Session
    weights: Mapping[str, float]
    schema: Schema
    population: PopulationEstimate
    unbinned: set[str]
    categorical: Collection[str]
    reserve: Session | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    sparse: dict[str, float] = field(default_factory=dict)  # people, where the vote saw no value
    pending: dict[str, TypeInference] = field(default_factory=dict)  # without an encoding yet
    result: InferredColumns = field(default_factory=InferredColumns)

    @property
    def counts_cost(self) -> float:
        return _RECOUNTED_COST if self.reserve else _COUNTS_COST

    def split_budget(self, cost: float, later_cost: float) -> float:
        return self.session.budget.rho_left * cost / (cost + later_cost) if cost else 0.0

    def limit_budget(
        self, rho: float, names: Collection[str], precision: float, max_fraction: float = 1.0
    ) -> float:
        """Without marginals to estimate, noise below people / `precision` gains little."""
        if not self.unbinned.issuperset(names):
            return rho
        rho = min(rho, max_fraction * self.session.budget.rho)
        return allocate_budget(rho, len(names), self.population.people / precision, 1)

    def has_only_words(self, name: str) -> bool:
        inferred = self.pending[name]
        is_numeric = inferred.column_format.is_ordered and name not in self.categorical
        return not (is_numeric or inferred.has_text)

    def sum_weights(self, names: Iterable[str]) -> float:
        return sum(self.weights[name] for name in names)

    def compute_pending_cost(self) -> float:
        return sum(
            self.weights[name] * _NAMES_COST * pending.has_text
            + self.weights[name]
            * (_HISTOGRAM_COST if pending.column_format.is_ordered else self.counts_cost)
            for name, pending in self.pending.items()
        )

    def infer_types(self) -> None:
        schema, people, dropped = self.schema, self.population.people, self.result.dropped
        binned = [name for name in self.weights if name not in self.unbinned]
        for name in binned:
            kind = schema[name].kind
            if kind == "identifier" or (kind is None and is_identifier_name(name)):
                dropped[name] = IDENTIFIER
        weights = {name: weight for name, weight in self.weights.items() if name not in dropped}
        voters = [name for name in weights if needs_inference(schema[name])]
        later_cost = sum(
            weight * (_TYPE_COST if name in self.unbinned else _HISTOGRAM_COST)
            for name, weight in weights.items()
        )
        max_rho = self.split_budget(_TYPE_COST * (self.sum_weights(voters) + 1), later_cost)
        # An unbinned column that is declared a number needs only its decimal mark.
        is_open = any(name in binned or schema[name].kind is None for name in voters)
        if is_open:
            hint = ", keep fewer columns, or declare them in a schema"
            require_people(
                self.session, people, SIGNIFICANT_Z * (len(voters) / max_rho) ** 0.5, hint
            )
        precision = _BINNED_TYPE_PRECISION if binned else _UNBINNED_TYPE_PRECISION
        stddev = people / (precision if is_open else _MARK_PRECISION)
        # Bins also use the rare forms, such as the longest decimals, which a larger ρ resolves.
        min_fraction = _RESERVED_TYPE_FRACTION if self.reserve else _BINNED_TYPE_FRACTION
        min_rho = max_rho * (min_fraction if binned else _UNBINNED_TYPE_FRACTION)
        rho = min(max_rho, max((self.sum_weights(voters) + 1) / (2 * stddev**2), min_rho))
        if self.reserve:  # later queries correct a coarse vote
            required = (self.sum_weights(voters) + 1) * (_MIN_TYPE_PRECISION / people) ** 2 / 2
            rho = min(rho, max(required, _TYPE_FRACTION * self.reserve.budget.rho))
        for name, inferred in infer_types(self.session, weights, schema, rho).items():
            self.result.formats[name] = column_format = inferred.column_format
            # The vote can miss a third label beside two words, so only a schema closes a pair.
            is_closed = schema[name].values or schema[name].kind == "boolean"
            if name in self.categorical and column_format.is_ordered:
                self.pending[name] = _make_categorical(inferred, schema[name])
            elif name not in binned and is_closed and not inferred.has_text:
                encoding = Categories(name, column_format, inferred.words, False, True)
                self.result.encodings[name] = encoding
            elif name in binned or not column_format.is_ordered:
                self.pending[name] = inferred

    def infer_sparse_types(self) -> None:
        """Vote again, more precisely, on the columns that are missing for nearly everyone."""
        if not (weights := {name: count**-2 for name, count in self.sparse.items()}):
            return
        max_rho = self.split_budget(
            _NAMES_COST * self.sum_weights(weights), self.compute_pending_cost()
        )
        rho = min(_SPARSE_TYPE_PRECISION**2 * sum(weights.values()) / 2, max_rho)
        for name, inferred in infer_types(self.session, weights, self.schema, rho, True).items():
            if inferred.column_format.is_ordered and not inferred.ambiguity:
                self.result.formats[name] = inferred.column_format
                self.pending[name] = inferred
                if name in self.categorical:
                    self.pending[name] = _make_categorical(inferred, self.schema[name])
                elif name in self.unbinned:
                    del self.pending[name]

    def count_levels(self, names: list[str], selected: Mapping[str, Collection[str]]) -> None:
        types, candidates = {name: self.pending.pop(name) for name in names}, {}
        for name, inferred in types.items():
            words, labels = inferred.words, selected.get(name, ())
            is_calendar = len(words) in (7, 12) and set(labels) <= set(words)
            is_complete = len(words) == 2 if name in self.unbinned else is_calendar
            keeps_words = bool(self.schema[name].values or is_complete)
            candidates[name] = list_candidates(
                inferred.column_format, words, labels, keeps_words, self.vocabularies.get(name)
            )
        later_cost = self.compute_pending_cost() + _COUNTS_COST / 2
        weights = {n: self.weights[n] * (1 + (n in self.vocabularies)) for n in names}
        # Where the vote saw no value, this count decides whether the column has any.
        weights |= {n: _SPARSE_WEIGHT * weights[n] for n in names if not candidates[n].values}
        rho = self.split_budget(self.counts_cost * sum(weights.values()), later_cost)
        rho = self.limit_budget(rho, names, _COUNTS_PRECISION, _UNBINNED_COUNTS_FRACTION)
        counted = count_categories(self.session, candidates, weights, self.schema, rho)
        for name, levels in counted.items():
            is_open = name not in selected and self.schema[name].kind is None
            if levels.other_fraction and is_open and not types[name].column_format.is_ordered:
                self.pending[name] = TypeInference(_CATEGORY, types[name].words, has_text=True)
                if not types[name].words:
                    self.sparse[name] = levels.other_fraction * self.population.people
                continue
            self.result.encodings[name], self.result.margins[name] = (
                levels.encoding,
                levels.marginal,
            )
            if levels.other_fraction:
                self.result.other_fractions[name] = levels.other_fraction

    def select_names(self, delta: float, caps: Mapping[str, int]) -> None:
        texts = {name: self.weights[name] for name, t in self.pending.items() if t.has_text}
        cost = _NAMES_COST * self.sum_weights(texts)
        rho = self.split_budget(cost, self.compute_pending_cost() - cost)
        rho = self.limit_budget(rho, texts, _NAMES_PRECISION)
        if self.reserve and texts and delta:
            delta /= 2
            sufficient = compute_selection_rho(_FIRST_THRESHOLD * self.population.people, delta)
            rho = min(_FIRST_NAMES_FRACTION * rho, sufficient * len(texts))
        counts = select_labels(self.session, texts, rho, delta, caps)
        if self.reserve and texts and delta:
            self.search_rare_labels(
                self.reserve, {n: counts[n] for n in texts if n not in caps}, delta
            )
        selected = {
            name: select_categories(name, counts[name], self.schema[name].kind == "category")
            for name in texts
        }
        for name, labels in list(selected.items()):
            column_format, words = self.pending[name].column_format, self.pending[name].words
            if column_format.is_ordered and name in self.categorical:
                labels = selected[name] = normalize_numbers(labels, column_format.decimal_mark)
            elif column_format.is_ordered and is_mixed_scale(
                *to_series(labels), self.population.people
            ):
                column_format = _CATEGORY
            elif column_format.is_ordered:
                del selected[name]
            self.pending[name] = TypeInference(column_format, words)
            if name in selected and not (labels or words or name in self.vocabularies):
                self.result.dropped[name] = TOO_VARIED
                del self.pending[name], selected[name]
        self.count_levels(list(selected), selected)

    def search_rare_labels(
        self, reserve: Session, labels: Mapping[str, dict[str, float]], delta: float
    ) -> None:
        """But not in columns whose name or whose labels so far suggest personal values."""
        labels = {
            name: counts
            for name, counts in labels.items()
            if self.schema[name].kind == "category"
            or (select_categories(name, counts) if counts else not suggest_personal_kinds(name))
        }
        unit = _RESERVE_COLUMN_COUNT * reserve.budget.rho / self.sum_weights(self.weights)
        search = LabelSearch(
            reserve.allocate(_NAMES_RESERVE_FRACTION * reserve.budget.rho),
            labels,
            {name: self.pending[name].words for name in labels},
            {name: min(unit * self.weights[name], reserve.budget.rho) for name in labels},
            self.population.people,
            self.vocabularies,
        )
        search.run(delta)

    def measure_numbers(self, delta: float, time: str | None) -> None:
        session, schema, result = self.session, self.schema, self.result
        if self.reserve:
            self.widen_formats(self.reserve)
        columns = {name: self.make_numeric_column(name, name != time) for name in self.pending}
        people, rho = self.population.people, self.split_budget(1, _LATER_FRACTION)
        for name, binned in infer_numbers(
            session, columns, people, rho, delta, self.reserve
        ).items():
            result.encodings[name], result.margins[name] = binned
        result.dropped |= {n: TOO_VARIED for n in columns if n not in result.encodings}
        undeclared = {n: e for n, e in result.encodings.items() if schema[n].kind is None}
        rho = self.split_budget(1, _LATER_FRACTION)
        for name, recoded in find_open_ended_levels(
            session, undeclared, result.margins, rho
        ).items():
            result.encodings[name], result.margins[name] = recoded

    def widen_formats(self, reserve: Session) -> None:
        formats = {
            name: inferred.column_format
            for name, inferred in self.pending.items()
            if not inferred.column_format.is_temporal
            and self.schema[name].decimals is None
            and self.schema[name].kind != "integer"
        }
        rho = min(_DECIMALS_FRACTION * reserve.budget.rho, reserve.budget.rho_left / 4)
        for name, widened in find_rare_decimals(
            reserve, formats, self.population.people, rho
        ).items():
            self.pending[name] = TypeInference(widened)

    def make_numeric_column(self, name: str, has_pattern: bool) -> NumericColumn:
        declared, column_format = self.schema[name], self.pending[name].column_format
        is_open = declared.kind is None and column_format.kind == "integer"
        weight = self.weights[name] * (_SPARSE_WEIGHT if name in self.sparse else 1)
        is_code = is_open and has_pattern and self.reserve is not None and is_code_name(name)
        value = read_closed_number(name, column_format) if is_open else number(name, column_format)
        return NumericColumn(
            value,
            column_format,
            declared,
            weight,
            has_pattern,
            is_year_name(name),
            is_code,
        )

    def drop_identifiers(self, max_rho: float) -> None:
        result, rho = self.result, min(self.session.budget.rho_left, max_rho)
        serials = find_serial_numbers(
            self.session, result.encodings, self.schema, self.population, rho
        )
        result.dropped |= dict.fromkeys(serials, IDENTIFIER)
        kept = [name for name in self.weights if name not in result.dropped]
        result.encodings = {n: result.encodings[n] for n in kept if n in result.encodings}
        result.margins = {n: result.margins[n] for n in kept if n in result.margins}


def _make_categorical(inferred: TypeInference, declared: ColumnSchema) -> TypeInference:
    """Integers within declared bounds need no selection of their labels."""
    column_format, low, high = inferred.column_format, declared.min, declared.max
    if inferred.has_text or column_format.is_temporal:
        return TypeInference(_CATEGORY, has_text=True)
    if column_format.kind != "integer" or low is None or high is None or high - low > MAX_TERMS:
        return TypeInference(column_format, has_text=True)
    return TypeInference(
        column_format, tuple(map(str, range(math.ceil(low), math.floor(high) + 1)))
    )
