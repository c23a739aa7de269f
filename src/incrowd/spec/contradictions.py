"""Proves that rules cannot hold together, before any privacy is spent on them.

Each operand of a comparison becomes a free variable. Only the order of the variables and
the constants then matters, so a few trial values around each constant cover every case. What
this cannot prove, such as `x > 2` with `x + 1 < 0`, shows when rows are drawn.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from itertools import combinations
from zlib import crc32

import polars as pl
from sqlglot import exp

from incrowd.spec.sql import COMPARISONS, evaluate_sql, list_columns, parse

MAX_TRIALS = 300_000
_MAX_PAIRS = 100
_EQUALITIES = (exp.EQ, exp.NEQ, exp.In)


def find_contradiction(rules: Sequence[str]) -> tuple[str, ...]:
    """A few rules that no row can satisfy with its values present; none if that is not proved."""
    trees = {rule: _abstract_condition(parse(rule).copy()) for rule in rules}
    names = {rule: set(list_columns(tree)) for rule, tree in trees.items()}
    pairs = [(a, b) for a, b in combinations(trees, 2) if names[a] & names[b]]
    groups = [{rule} for rule in trees]
    for pair in pairs:
        joined = [group for group in groups if group & set(pair)]
        groups = [group for group in groups if group not in joined] + [set().union(*joined)]
    larger = [tuple(rule for rule in trees if rule in group) for group in groups if len(group) > 2]
    subsets = [*((rule,) for rule in trees), *pairs[:_MAX_PAIRS], *larger]
    return next(
        (subset for subset in subsets if _is_unsatisfiable([trees[rule] for rule in subset])), ()
    )


def _abstract_condition(node: exp.Expr) -> exp.Expr:
    """Keep the logic and the comparisons, with numbers for constants and names for all else."""
    children = list(node.iter_expressions())
    if isinstance(node, exp.And | exp.Or | exp.Not | exp.Paren | exp.Boolean):
        parts: Sequence[exp.Expr | None] = [_abstract_condition(child) for child in children]
    elif type(node) in (*COMPARISONS, exp.Between, exp.In):
        parts = [_abstract_operand(child, isinstance(node, _EQUALITIES)) for child in children]
    else:
        parts = [None]
    if any(part is None for part in parts):
        return exp.column(f"whether {node.sql()}").neq(0)
    for child, part in zip(children, parts, strict=True):
        if part is not child:
            child.replace(part)
    return node


def _abstract_operand(node: exp.Expr, is_equality: bool) -> exp.Expr | None:
    """None for a constant that cannot be ordered as a number."""
    if isinstance(node, exp.Null):
        return node
    if list_columns(node):
        return exp.column(node.name if isinstance(node, exp.Column) else node.sql())
    value = node.this if isinstance(node, exp.Cast) else node
    text = value.name if value.is_string else value.sql()
    with suppress(ValueError):
        return exp.Literal(this=repr(float(text)), is_string=False)
    with suppress(ValueError):
        seconds = datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
        return exp.Literal(this=repr(seconds), is_string=False)
    return exp.convert(crc32(text.encode())) if is_equality and node.is_string else None


def _is_unsatisfiable(trees: list[exp.Expr]) -> bool:
    conjunction = exp.and_(*trees)
    names, literals = list_columns(conjunction), list(conjunction.find_all(exp.Literal))
    # If variables are compared with each other, all of them must fit between two constants.
    compares_variables = any(
        len(list_columns(node)) > 1 for node in conjunction.find_all(exp.Predicate)
    )
    gap = len(names) + 1 if compares_variables else 2
    constants = sorted({float(literal.name) for literal in literals})
    for literal in literals:
        literal.set("this", str((constants.index(float(literal.name)) + 1) * gap))
    values: list[int | None] = [*range(1, (len(constants) + 1) * gap)]
    values += [None] * bool(conjunction.find(exp.Null, exp.NullSafeEQ, exp.NullSafeNEQ))
    if len(values) ** len(names) > MAX_TRIALS:
        return False
    axes = (pl.DataFrame({name: values}) for name in names)
    trials = reduce(lambda a, b: a.join(b, how="cross"), axes, pl.DataFrame({"": [0]}))
    return not evaluate_sql(conjunction, trials).fill_null(True).any()
