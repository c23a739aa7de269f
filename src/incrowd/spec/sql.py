"""Compiles SQL over one row to typed expressions. sqlglot only parses: no text is ever run.

A column's type is not known until privacy has been spent, so no type is an error: a value that
cannot be converted is null.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import polars as pl
import sqlglot
from sqlglot import exp

from incrowd.errors import UserError, require_columns
from incrowd.spec.column_formats import ColumnFormat, Kind
from incrowd.spec.expressions import Expr, apply, cell, literal
from incrowd.spec.functions import DTYPES, evaluate_typed, to_polars
from incrowd.spec.labels import NOT_ALWAYS_MISSING

MAX_SQL_LENGTH = 4000
MAX_SQL_DEPTH = 50

# Each SQL type's kinds, in order of precedence for a common type. A NULL takes the first kind.
_KINDS: dict[str, tuple[Kind, ...]] = {
    "date": ("date", "datetime"),
    "time": ("time",),
    "number": ("integer", "number"),
    "boolean": ("boolean",),
    "text": ("category",),
}
_DIRECT_CONVERSIONS = ("boolean_to_number", "number_to_boolean", "time_to_date", "date_to_time")
# Each parameter's type, or `any` for their common type. `?` marks an optional one, `*` repetition.
_FUNCTIONS_BY_SIGNATURE = {
    "number": "abs floor ceil float sqrt exp ln",
    "number number?": "round",
    "number number": "power",
    "any*": "least greatest coalesce",
    "any any": "nullif",
    "text": "lower upper length",
    "text*": "concat",
    "number month number": "make_date",
    "date": "date year quarter month monthname week weeknum day dayname dayofweek dayofyear hour",
    "date date": "datediff",
}
SIGNATURES = {name: key for key, names in _FUNCTIONS_BY_SIGNATURE.items() for name in names.split()}
_OPERATORS: dict[type, tuple[str, str]] = {
    exp.And: ("and_", "boolean boolean"),
    exp.Or: ("or_", "boolean boolean"),
    exp.Not: ("invert", "boolean"),
    exp.Neg: ("neg", "number"),
    exp.Mul: ("mul", "number number"),
    exp.Div: ("divide", "number number"),
    exp.Mod: ("modulo", "number number"),
    exp.DPipe: ("concat", "text text"),
    exp.Like: ("like", "text text"),
}
COMPARISONS: dict[type, str] = {
    exp.EQ: "eq", exp.NEQ: "ne", exp.LT: "lt", exp.LTE: "le", exp.GT: "gt", exp.GTE: "ge",
    exp.Is: "eq_missing", exp.NullSafeEQ: "eq_missing", exp.NullSafeNEQ: "ne_missing",
}  # fmt: skip
_INTERVALS = {"year": "y", "month": "mo", "week": "w", "day": "d", "hour": "h", "minute": "m"}
_CASTS = {"DATE": "date", "INT": "round", "BIGINT": "round", "DOUBLE": "float", "FLOAT": "float",
          "TEXT": "concat", "VARCHAR": "concat"}  # fmt: skip
_ALIASES = {"datefromparts": "make_date", "pow": "power"}


def compile_condition(
    sql: str, column_formats: Mapping[str, ColumnFormat], person: str | None = None
) -> Expr:
    """An expression for `Where`: 1 where `sql` is true, 0 where false, and missing where null."""
    require_columns(list_columns(parse(sql)), list(column_formats), f"The condition {sql!r}")
    return _convert(_CellCompiler(column_formats, person).compile(parse(sql)), "boolean")


def compile_value(
    tree: exp.Expr,
    column_formats: Mapping[str, ColumnFormat],
    person: str | None = None,
    sql_type: str | None = None,
) -> tuple[Expr, Kind]:
    """A typed expression of raw cells, converted to `sql_type` if that is given, and its kind."""
    value = _CellCompiler(column_formats, person).compile(tree)
    value = _convert(value, sql_type) if sql_type else value
    return value, _infer_kind(value) or "category"


def evaluate_sql(tree: exp.Expr, frame: pl.DataFrame, kind: Kind | None = None) -> pl.Series:
    """Evaluate on typed rows that need no protection, converting to the SQL type of `kind`."""
    kinds = {name: _get_kind(frame[name].dtype) or "category" for name in list_columns(tree)}
    columns = {name: frame[name].cast(DTYPES[kinds[name]], strict=False) for name in kinds}
    value = _Compiler({name: ColumnFormat(kinds[name]) for name in kinds}).compile(tree)
    if kind not in (None, "category"):
        value = _convert(value, _get_sql_type(kind))
    return evaluate_typed(value, lambda leaf: columns[str(leaf.params[0])], frame.height)


@lru_cache(maxsize=256)
def parse(sql: str) -> exp.Expr:
    """The syntax tree of one allowed expression. The caller must not change it."""
    tree = parse_syntax(sql)
    _Compiler(dict.fromkeys(list_columns(tree), ColumnFormat("number"))).compile(tree)
    return tree


def parse_syntax(sql: str) -> exp.Expr:
    """The syntax tree of one expression, which may use what `parse` does not allow."""
    if len(sql) > MAX_SQL_LENGTH:
        raise UserError(f"A SQL expression is over {MAX_SQL_LENGTH} characters. Split it.")
    try:
        trees = sqlglot.Dialect().parse_into(exp.Condition, sql) if sql.strip() else []
    except sqlglot.errors.SqlglotError, RecursionError:
        trees = []
    if len(trees) != 1 or trees[0] is None:
        raise UserError(
            f"{sql!r} is not one SQL expression. Put text in single quotes, and a column's name "
            "in double quotes if it has spaces or signs."
        )
    if max(node.depth for node in trees[0].walk()) > MAX_SQL_DEPTH:
        raise UserError(f"{sql!r} nests over {MAX_SQL_DEPTH} levels deep. Split it.")
    return trees[0]


def list_columns(tree: exp.Expr) -> tuple[str, ...]:
    return tuple(dict.fromkeys(c.name for c in tree.find_all(exp.Column, bfs=False)))


def match_equation(tree: exp.Expr) -> tuple[str, str] | None:
    """The column and the formula of a rule such as `total = price * quantity`."""
    if isinstance(tree, exp.EQ):
        for column, formula in ((tree.left, tree.right), (tree.right, tree.left)):
            if isinstance(column, exp.Column) and list_columns(formula):
                return column.name, formula.sql()
    return None


def make_date_checks(tree: exp.Expr) -> list[str]:
    """For each call of `make_date`, the rule that its arguments make a date or one is null."""
    return [
        " OR ".join(
            [f"{node.sql()} IS NOT NULL"]
            + [arg.is_(exp.Null()).sql() for arg in node.iter_expressions() if list_columns(arg)]
        )
        for node in tree.walk()
        if get_function_name(node) == "make_date"
    ]


@dataclass(frozen=True)
class _Compiler:
    column_formats: Mapping[str, ColumnFormat]

    def compile(self, node: Any) -> Expr:
        value = self._compile_node(node)
        return apply("invert", value) if node.args.get("negate") else value

    def _compile_node(self, node: Any) -> Expr:
        match node:
            case exp.Paren():
                return self.compile(node.this)
            case exp.Column() if not node.table and not node.is_star:
                return cell(node.name, self.column_formats[node.name])
            case exp.Literal() | exp.Boolean() | exp.Null():
                return _compile_literal(node)
            case _ if type(node) in COMPARISONS:
                return self._compare(COMPARISONS[type(node)], node.this, node.expression)
            case exp.Between() if not node.args.get("symmetric"):
                is_above = self._compare("ge", node.this, node.args["low"])
                return apply("and_", is_above, self._compare("le", node.this, node.args["high"]))
            case exp.In() if node.expressions:
                return apply("any", *(self._compare("eq", node.this, e) for e in node.expressions))
            case exp.Case():
                return self._compile_case(node.this, node.args["ifs"], node.args.get("default"))
            case exp.If():
                return self._compile_case(None, [node], node.args.get("false"))
            case exp.Add() | exp.Sub():
                return self._compile_sum(node, isinstance(node, exp.Sub))
            case exp.Extract() if node.name.lower() in SIGNATURES:
                return self._compile_call(node, [node.expression], node.name.lower())
            case exp.Cast() if node.to.this.name in _CASTS:
                return self._compile_call(node, [node.this], _CASTS[node.to.this.name])
            case _ if type(node) in _OPERATORS:
                return self._compile_call(node, [*node.iter_expressions()], *_OPERATORS[type(node)])
            case _ if (name := get_function_name(node)) in SIGNATURES:
                return self._compile_call(node, [*node.iter_expressions()], name)
        raise UserError(
            f"A SQL expression cannot use {node.sql()}. It sees one row, and has comparisons, "
            f"arithmetic, CASE and these functions: {', '.join(SIGNATURES)}."
        )

    def _compile_call(
        self, node: exp.Expr, arguments: list[exp.Expr], name: str, signature: str = ""
    ) -> Expr:
        signature = signature or SIGNATURES[name]
        types = signature.rstrip("?*").split()
        types *= max(len(arguments), 1) if "*" in signature else 1
        if not len(types) - ("?" in signature) <= len(arguments) <= len(types):
            raise UserError(f"{node.sql()} has the wrong number of arguments.")
        values = [self.compile(argument) for argument in arguments]
        if "any" in types:
            return apply(name, *_unify(values))
        return apply(name, *map(_convert, values, types, strict=False))

    def _compare(self, name: str, *nodes: exp.Expr) -> Expr:
        left, right = (
            apply("round_for_comparison", side) if _infer_kind(side) == "number" else side
            for side in _unify([self.compile(node) for node in nodes])
        )
        return apply(name, left, right)

    def _compile_case(self, subject: Any, branches: list[exp.If], default: Any) -> Expr:
        conditions = [
            self._compare("eq", subject, branch.this)
            if subject
            else _convert(self.compile(branch.this), "boolean")
            for branch in branches
        ]
        nodes = [branch.args["true"] for branch in branches] + [default or exp.Null()]
        *values, result = _unify([self.compile(node) for node in nodes])
        for condition, value in zip(reversed(conditions), reversed(values), strict=True):
            result = apply("case", condition, value, result)
        return result

    def _compile_sum(self, node: exp.Expr, is_difference: bool) -> Expr:
        """Numbers, a date and days or an interval, or the days between two dates."""
        left, operand = self.compile(node.this), node.expression
        if isinstance(operand, exp.Interval):
            unit = _INTERVALS.get(operand.text("unit").lower().rstrip("s"))
            if not unit or not re.fullmatch("[0-9]{1,4}", operand.name):
                raise UserError(f"Write {operand.sql()} in the form INTERVAL 3 DAY.")
            interval = literal(f"{'-' * is_difference}{operand.name}{unit}", "category")
            return apply("add_interval", _convert(left, "date"), interval)
        right = self.compile(operand)
        if _infer_type(right) in ("date", "time"):
            if is_difference:
                dates = [_convert(value, "date") for value in _unify([left, right])]
                are_days = set(map(_infer_kind, dates)) == {"date"}
                return apply("datediff" if are_days else "elapsed_days", *dates)
            left, right = right, left
        right = _convert(right, "number")
        right = apply("neg", right) if is_difference else right
        if _infer_type(left) == "date":
            return apply("add_days", left, right)
        return apply("add", _convert(left, "number"), right)


@dataclass(frozen=True)
class _CellCompiler(_Compiler):
    """For raw cells, which keep their text whatever the format of their column."""

    person: str | None = None  # backends hold this column in lower case

    def _compare(self, name: str, *nodes: exp.Expr) -> Expr:
        for column, text in (nodes, nodes[::-1]):
            if isinstance(column, exp.Column) and text.is_string:
                word = text.name.lower() if column.name == self.person else text.name
                if self._is_label(column.name, word):
                    literals = (word,) * (word in NOT_ALWAYS_MISSING)
                    sides = [
                        cell(column.name, ColumnFormat("category", literals=literals)),
                        literal(word, "category"),
                    ]
                    return apply(name, *sides[:: 1 if column is nodes[0] else -1])
        return super()._compare(name, *nodes)

    def _compile_call(
        self, node: exp.Expr, arguments: list[exp.Expr], name: str, signature: str = ""
    ) -> Expr:
        value = super()._compile_call(node, arguments, name, signature)
        args = [_read_as_text(arg) for arg in value.args]
        if name == "like" and args[0].op == "cell" and args[0].params[0] == self.person:
            args[1] = apply("lower", args[1])
        return replace(value, args=tuple(args))

    def _is_label(self, column: str, word: str) -> bool:
        """Whether `word` can match the column only as text, as `3+` and `NA` do among numbers."""
        column_format = self.column_formats[column]
        if column_format.is_temporal:
            return False
        value = _convert(literal(word, "category"), _get_sql_type(column_format.kind))
        return (
            column_format.kind == "category" or pl.select(to_polars(value, pl.lit)).item() is None
        )


def _read_as_text(value: Expr) -> Expr:
    """The text of a number's cell is the cell itself, so `zip LIKE '%0'` sees no `.0`."""
    source = value.args[0] if value.params == ("to_text",) else value
    if source is not value and source.op == "cell" and _infer_type(source) == "number":
        return cell(str(source.params[0]), ColumnFormat("category"))
    return value


def get_function_name(node: exp.Expr) -> str:
    if not isinstance(node, exp.Func):
        return ""
    name = node.name if isinstance(node, exp.Anonymous) else node.sql_name().replace("_", "")
    return _ALIASES.get(name.lower(), name.lower())


def _compile_literal(node: exp.Expr) -> Expr:
    if not isinstance(node, exp.Literal):
        return literal(node.this, "boolean" if isinstance(node, exp.Boolean) else None)
    if node.is_string:
        return literal(node.name, "category")
    if re.fullmatch("[0-9]{1,18}", node.name):
        return literal(int(node.name), "integer")
    try:
        return literal(float(node.name), "number")
    except ValueError as error:
        raise UserError(f"{node.name} is not a number.") from error


def _get_kind(dtype: pl.DataType) -> Kind | None:
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "number"
    return next((kind for kind in DTYPES if DTYPES[kind] == dtype.base_type()), None)


def _get_sql_type(kind: Kind | None) -> str:
    return next((sql_type for sql_type in _KINDS if kind in _KINDS[sql_type]), "null")


@lru_cache(maxsize=4096)
def _infer_kind(value: Expr) -> Kind | None:
    """The kind of the values that `value` gives; None for NULL."""

    def read_null(leaf: Any) -> pl.Expr:
        return pl.lit(None, DTYPES[leaf.params[1].kind])

    query = pl.LazyFrame().select(to_polars(value, read_null))
    return _get_kind(query.collect_schema().dtypes()[0])


def _infer_type(value: Expr) -> str:
    return _get_sql_type(_infer_kind(value))


def _unify(values: Sequence[Expr]) -> list[Expr]:
    types = set(map(_infer_type, values))
    common_type = next((sql_type for sql_type in _KINDS if sql_type in types), "number")
    return [_convert(value, common_type) for value in values]


def _convert(value: Expr, target: str) -> Expr:
    """Convert to a SQL type or to `month`, through text if there is no direct conversion."""
    source = _infer_type(value)
    if source == target:
        return value
    if source == "null":
        return literal(None, _KINDS.get(target, _KINDS["number"])[0])
    if (name := f"{source}_to_{target}") in _DIRECT_CONVERSIONS:
        return apply(name, value)
    text = apply("to_text", value)
    return text if target == "text" else apply(f"text_to_{target}", text)
