"""How a model reads each of its columns: from the schema, from known encodings, or privately."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from incrowd.errors import Refusal
from incrowd.inference.categories import encode_levels, read_clamped_number
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import PopulationEstimate
from incrowd.inference.session import Session
from incrowd.spec.column_formats import OTHER, SECONDS_PER_DAY, ColumnFormat
from incrowd.spec.encodings import Bins, Categories, Encoding
from incrowd.spec.expressions import Expr
from incrowd.spec.formula import Formula
from incrowd.spec.schema import ColumnSchema, Schema

_INFERENCE_FRACTION = 0.3  # of the budget at most; numbers and large populations take far less


@dataclass(frozen=True)
class ModelVariable:
    """A column of numbers, of categories, or of numbers that C(...) treats as categories."""

    name: str
    column_format: ColumnFormat
    levels: tuple[str, ...] = ()  # sorted
    has_other: bool = False  # without it, a row with an unlisted value is left out
    low: float | None = None
    high: float | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        format_label = str.title if self.column_format.kind == "boolean" else str
        return (*map(format_label, self.levels), *[OTHER] * self.has_other)

    @property
    def unit(self) -> float:
        """A date counts in days."""
        return SECONDS_PER_DAY if self.column_format.is_temporal else 1

    @property
    def number(self) -> Expr:
        value = read_clamped_number(self.name, self.column_format, self.low, self.high)
        return value / self.unit if self.column_format.is_temporal else value

    @property
    def code(self) -> Expr:
        return encode_levels(self.name, self.column_format, self.levels, self.low, self.high)


def infer_variables(
    session: Session,
    formula: Formula,
    schema: Schema,
    encodings: Mapping[str, Encoding],
    population: PopulationEstimate,
    delta: float,
    others: Sequence[str] = (),
) -> dict[str, ModelVariable]:
    """The formula's columns and `others`. Spends nothing on what `schema` or `encodings` state."""
    categorical, declared = formula.categorical_columns, dict(schema.columns)
    names = dict.fromkeys([*(n for factor in formula.factors for n in factor.columns), *others])
    weights = {name: 1.0 for name in names if name not in encodings}
    for name, bins in encodings.items():
        if name in categorical and isinstance(bins, Bins):  # its range gives the candidate levels
            low, high = bins.bounds if bins.levels else (None, None)
            known = bins.column_format
            declared[name] = ColumnSchema(
                known.kind, low, high, decimals=known.decimals, decimal_mark=known.decimal_mark
            )
            weights[name] = 1.0
    inferred = infer_columns(
        session,
        weights,
        replace(schema, columns=declared),
        population,
        _INFERENCE_FRACTION * session.budget.rho_left,
        delta,
        unbinned=weights,
        categorical=categorical,
    )
    variables = {}
    for name in names:
        encoding = inferred.encodings.get(name, encodings.get(name))
        if name in inferred.dropped or (isinstance(encoding, Categories) and not encoding.values):
            raise Refusal(
                f"No value of {name!r} is shared by enough people to be named. Leave it out of "
                "the formula, list its values in a schema, or raise `epsilon=`."
            )
        column_format = encoding.column_format if encoding else inferred.formats[name]
        variable = ModelVariable(name, column_format, low=schema[name].min, high=schema[name].max)
        if isinstance(encoding, Categories):
            variable = replace(
                variable, levels=_sort_levels(encoding), has_other=encoding.has_other
            )
        variables[name] = variable
    return variables


def _sort_levels(encoding: Categories) -> tuple[str, ...]:
    """In the order that statsmodels gives them: as numbers if all are."""
    levels = sorted(set(encoding.values) - {OTHER})
    with suppress(ValueError):
        levels.sort(key=lambda text: float(text.replace(encoding.column_format.decimal_mark, ".")))
    return tuple(levels)
