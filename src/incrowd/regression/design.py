"""A formula's outcome and design matrix as expressions, coded and named as statsmodels does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, product

import numpy as np

from incrowd.errors import UserError, require_choice
from incrowd.regression.range_search import Scale
from incrowd.regression.scales import INTERCEPT, Term
from incrowd.regression.variables import ModelVariable
from incrowd.spec.encodings import Bins, Encoding
from incrowd.spec.expressions import Expr, lookup
from incrowd.spec.formula import MAX_TERMS, Formula, FormulaFactor, bind

# For each categorical factor of a block of columns, whether it keeps its reference level.
Block = dict[FormulaFactor, bool]


@dataclass(frozen=True)
class Design:
    formula: Formula
    variables: Mapping[str, ModelVariable]
    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # their histograms give scales

    @property
    def positive(self) -> str | None:
        """The value that counts as 1, if the outcome is a column of two categories."""
        outcome = self.formula.outcome
        if outcome.is_truth or not self._is_categorical(outcome):
            return None
        labels = self._labels(outcome)
        if len(labels) != 2 or self.variables[outcome.columns[0]].has_other:
            raise UserError(
                f"The outcome {outcome.name} must be a number or have two values, but it seems to "
                f"have {', '.join(labels)}. List its two values in a schema, or choose one: "
                f'I({outcome.name} == "{labels[0]}") ~ ...'
            )
        return labels[1]

    def outcome(self) -> Term:
        outcome = self.formula.outcome
        if self.positive or outcome.is_truth:
            return self._make_dummies(outcome, is_full=True)[
                f"{outcome.name}[{self.positive or True}]"
            ]
        return self._number(outcome)

    def terms(self) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        for factors, block in self._list_blocks():
            parts = [
                self._make_dummies(f, block[f]) if f in block else {f.name: self._number(f)}
                for f in factors
                if f in block or not self._is_categorical(f)
            ]
            if len(terms) + math.prod(map(len, parts)) > MAX_TERMS:
                raise UserError(
                    f"With its categories, the model has more than the limit of {MAX_TERMS} "
                    "terms. Leave out an interaction, or a column that has many values."
                )
            for names in product(*parts):
                chosen = [part[name] for part, name in zip(parts, names, strict=True)]
                terms[":".join(names) or "Intercept"] = _interact(chosen)
        if not terms:
            raise UserError("The model has no terms: its categories have only one value each.")
        return terms

    def _list_blocks(self) -> Iterator[tuple[tuple[FormulaFactor, ...], Block]]:
        """Each term adds the effects of those subsets of its categories that are still missing."""
        spanned = set()
        for factors in self.formula.terms:
            categories = [factor for factor in factors if self._is_categorical(factor)]
            numbers = frozenset(factors).difference(categories)
            blocks = []
            for size in range(len(categories) + 1):
                for subset in combinations(categories, size):
                    if (numbers, frozenset(subset)) not in spanned:
                        spanned.add((numbers, frozenset(subset)))
                        blocks.append(dict.fromkeys(subset, False))
            yield from ((factors, block) for block in _merge_blocks(blocks))

    def _is_categorical(self, factor: FormulaFactor) -> bool:
        is_text = factor.column and not self.variables[factor.column].column_format.is_ordered
        return bool(factor.is_categorical or factor.is_truth or is_text)

    def _labels(self, factor: FormulaFactor) -> tuple[str, ...]:
        return ("False", "True") if factor.is_truth else self.variables[factor.columns[0]].labels

    def _make_dummies(self, factor: FormulaFactor, is_full: bool) -> dict[str, Term]:
        labels = self._labels(factor)
        code = self._value(factor) if factor.is_truth else self.variables[factor.columns[0]].code
        reference = labels[0] if factor.reference is None else factor.reference
        require_choice(reference, labels, f"The reference of {factor.name}")
        return {
            f"{factor.name}[{'' if is_full else 'T.'}{label}]": Term(
                lookup(code, np.arange(len(labels)) == index), group=factor.name
            )
            for index, label in enumerate(labels)
            if is_full or label != reference
        }

    def _number(self, factor: FormulaFactor) -> Term:
        value = self._value(factor)
        if factor.column is None:
            return Term(value)
        variable, encoding = self.variables[factor.column], self.encodings.get(factor.column)
        if (variable.column_format.kind, variable.low, variable.high) == ("integer", 0, 1):
            return Term(value, group=factor.name)
        if isinstance(encoding, Bins) and encoding.levels:
            return Term(value, scale=_compute_scale(encoding, variable.unit))
        if variable.low is None or variable.high is None:
            return Term(value)
        return Term(value, (variable.low / variable.unit, variable.high / variable.unit))

    def _value(self, factor: FormulaFactor) -> Expr:
        def read(name: str) -> Expr:
            variable = self.variables[name]
            if variable.column_format.is_ordered:
                return variable.number
            if variable.column_format.kind == "boolean":
                return lookup(variable.code, [text == "true" for text in variable.levels])
            raise UserError(
                f"{factor.name} treats {name!r} as a number, but it holds categories. Use the "
                f'column as it is, or compare it: I({name} == "{variable.labels[0]}").'
            )

        return bind(factor.value, read)


def _merge_blocks(blocks: list[Block]) -> list[Block]:
    """A block with one more factor absorbs another by keeping that factor's reference level."""
    for short, long in combinations(blocks, 2):
        if len(long) == len(short) + 1 and short.items() <= long.items():
            whole = {factor: short.get(factor, True) for factor in long}
            return _merge_blocks([whole if b is long else b for b in blocks if b is not short])
    return blocks


def _interact(parts: Sequence[Term]) -> Term:
    if len(parts) < 2:
        return parts[0] if parts else INTERCEPT
    groups = [part.group for part in parts if part.group]
    value = reduce(Expr.__mul__, (part.value for part in parts))
    return Term(value, group=":".join(groups) if len(groups) == len(parts) else None)


def _compute_scale(bins: Bins, unit: float) -> Scale:
    lows, highs = np.array(bins.lows), np.array(bins.highs)
    centre = np.average((lows + highs) / 2, weights=bins.shares)
    squares = ((lows + highs) / 2 - centre) ** 2 + (highs - lows + 1) ** 2 / 12
    spread, step = (
        math.sqrt(np.average(squares, weights=bins.shares)),
        bins.column_format.step / unit,
    )
    return Scale(float(centre) * step, spread * step)
