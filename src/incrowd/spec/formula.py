"""Model formulas. formulaic only parses them: each factor compiles from an allow-list."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from incrowd.errors import UserError, require_columns
from incrowd.spec.expressions import Expr, Function, call, constant, level
from incrowd.spec.names import is_identifier_name

MAX_TERMS = 300
MAX_FACTOR_LENGTH = 500
_MAX_EXPANDED_TERMS = 100_000
_BARE_NAME = r"[^\W\d][^-+*/:~^(),`]*"

_UNARY_FUNCTIONS: tuple[Function, ...] = (
    "abs", "sign", "floor", "round", "sqrt", "exp", "log", "log1p", "log2", "log10", "sin", "cos",
)  # fmt: skip
_BINARY_FUNCTIONS: tuple[Function, ...] = ("minimum", "maximum", "power")
_CALLS: dict[tuple[str, int], Callable[..., Expr]] = {
    **{(name, 1): partial(call, name) for name in _UNARY_FUNCTIONS},
    **{(name, 2): partial(call, name) for name in _BINARY_FUNCTIONS},
    ("I", 1): lambda value: value,
    ("square", 1): lambda value: value * value,
    ("clip", 3): Expr.clip,
}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    ast.Lt: Expr.__lt__,
    ast.LtE: Expr.__le__,
    ast.Gt: Expr.__gt__,
    ast.GtE: Expr.__ge__,
    ast.Eq: Expr.equals,
    ast.NotEq: lambda left, right: left.equals(right).equals(0),
}
_OPERATORS: dict[type, Function] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "modulo",
    ast.BitAnd: "minimum",
    ast.BitOr: "maximum",
}


@dataclass(frozen=True)
class FormulaFactor:
    """A column, C(column) or a transform, under the name that statsmodels gives it."""

    name: str
    value: Expr  # its leaves include `column(name)`, which `bind` replaces
    is_categorical: bool = False  # by C(...), whatever the column holds
    reference: str | None = None

    @property
    def column(self) -> str | None:
        """The column, if the factor is no more than that."""
        return str(self.value.params[0]) if self.value.op == "column" else None

    @property
    def is_truth(self) -> bool:
        return _is_boolean(self.value)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose values must be understood, and not just compared with a text."""
        return tuple(dict.fromkeys(_list_columns(self.value, ("column",))))


@dataclass(frozen=True)
class Formula:
    text: str
    outcome: FormulaFactor
    terms: tuple[tuple[FormulaFactor, ...], ...]  # the intercept has no factors

    @property
    def factors(self) -> tuple[FormulaFactor, ...]:
        return tuple(dict.fromkeys([self.outcome, *(f for term in self.terms for f in term)]))

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that the formula reads, the outcome's first."""
        return tuple(
            dict.fromkeys(c for factor in self.factors for c in _list_columns(factor.value))
        )

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_list_columns(self.outcome.value)))

    @property
    def predictor_columns(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(c for t in self.terms for f in t for c in _list_columns(f.value))
        )

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        """The columns inside C(...)."""
        return tuple(dict.fromkeys(f.columns[0] for f in self.factors if f.is_categorical))


def parse_formula(
    text: str, columns: Sequence[str], person: str | None = None, weights: str | None = None
) -> Formula:
    """Read `outcome ~ terms`. `.` stands for the other columns, but identifiers and `weights`."""
    left, right = _parse_sides(text, [name for name in columns if name not in (person, weights)])
    if len(left) != 1 or len(left[0].factors) != 1:
        raise UserError(f"The formula {text!r} must have one outcome, as in y ~ x1 + x2.")
    if not 0 < len(right) <= MAX_TERMS:
        raise UserError(f"A formula must have from 1 to {MAX_TERMS} terms, not {len(right)}.")
    terms = tuple(
        tuple(_compile_factor(f, text) for f in t.factors if f.expr != "1") for t in right
    )
    formula = Formula(text, _compile_factor(left[0].factors[0], text), terms)
    require_columns(formula.columns, columns, "The formula")
    if any(formula.outcome in term for term in terms):
        raise UserError(f"{formula.outcome.name} is on both sides of the formula. Remove one.")
    return formula


def column(name: str) -> Expr:
    return Expr("column", params=(name,))


def bind(value: Expr, read: Callable[[str], Expr]) -> Expr:
    """A factor's value, with `read(name)` in place of each column."""
    if value.op == "column":
        return read(str(value.params[0]))
    return Expr(value.op, tuple(bind(arg, read) for arg in value.args), value.params)


def _parse_sides(text: str, columns: Sequence[str]) -> tuple[list[Any], list[Any]]:
    import formulaic

    parser = formulaic.parser.DefaultFormulaParser(feature_flags={"twosided"})
    context = {
        "__formulaic_variables_available__": [c for c in columns if not is_identifier_name(c)]
    }
    quoted = _quote_names(text, columns)
    try:
        if (
            _count_expanded_terms(parser.get_ast(quoted, context=dict(context)), len(columns))
            > _MAX_EXPANDED_TERMS
        ):
            raise OverflowError(f"it has far more than the limit of {MAX_TERMS} terms")
        parsed: Any = formulaic.Formula(quoted, _parser=parser, _context=context)
        return (list(parsed.lhs), list(parsed.rhs)) if hasattr(parsed, "lhs") else ([], [])
    except Exception as error:  # formulaic lets Python's own errors through as well
        raise UserError(
            f"Cannot read the formula {text!r}: {str(error).partition(chr(10))[0].rstrip('.')}. "
            "Write it as y ~ x1 + x2, with `backticks` round a name that has spaces or signs."
        ) from error


def _quote_names(text: str, columns: Sequence[str]) -> str:
    """Quote bare names such as `Churn?` or `Day Mins`, which hold no operator to confuse."""
    names = [
        c for c in columns if c in text and re.fullmatch(_BARE_NAME, c) and not c.isidentifier()
    ]
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    pattern = rf"""(?<![\w.])({choices})(?![\w.(])|`[^`]*`|"[^"]*"|'[^']*'"""
    return re.sub(pattern, lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def _count_expanded_terms(node: Any, columns: int) -> float:
    """A bound on the terms that expanding a parsed formula would go through."""
    sizes = [_count_expanded_terms(arg, columns) for arg in getattr(node, "args", ())]
    match getattr(getattr(node, "operator", None), "symbol", None):
        case ".":
            return columns
        case "**" | "^":
            return max(sizes[0], 2.0) ** min(float(node.args[1].token), 99)
        case ":" | "*" as symbol:
            return sizes[0] * sizes[1] + (sum(sizes) if symbol == "*" else 0)
    return max(sum(sizes), 1)


def _compile_factor(parsed: Any, text: str) -> FormulaFactor:
    if parsed.eval_method.name == "LOOKUP":
        return FormulaFactor(parsed.expr, column(parsed.expr))
    name = parsed.expr if "'" in text else parsed.expr.replace("'", '"')  # as the user quoted
    if parsed.eval_method.name != "PYTHON" or len(name) > MAX_FACTOR_LENGTH:
        raise _make_error(name)
    try:
        code = re.sub("`([^`]*)`", lambda match: f"Q({match[1]!r})", parsed.expr)
        node = ast.parse(code, mode="eval").body
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "C":
            return _compile_categorical(name, node)
        return FormulaFactor(name, _compile(node))
    except (SyntaxError, OverflowError, RecursionError) as error:
        raise _make_error(name) from error


def _compile_categorical(name: str, node: ast.Call) -> FormulaFactor:
    """C(x), C(x, Treatment("a")) or C(x, Treatment(reference="a"))."""
    match node:
        case ast.Call(args=[value], keywords=[]):
            reference = None
        case ast.Call(args=[value, ast.Call(ast.Name("Treatment"), args, keywords)], keywords=[]):
            match [*args, *(keyword.value for keyword in keywords)]:
                case [ast.Constant(label)]:
                    reference = str(label)
                case _:
                    raise _make_error(name)
        case _:
            raise _make_error(name)
    factor = FormulaFactor(name, compiled := _compile(value), compiled.op == "column", reference)
    if not (factor.column or factor.is_truth):
        raise UserError(f"In {name}, C takes one column or a comparison. Add a column for it.")
    return factor


def _compile(node: ast.expr) -> Expr:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return column(name)
        case ast.Constant(int(value) | float(value)):
            return constant(value)
        case ast.UnaryOp(ast.USub(), operand):
            return _compile(operand) * -1
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return call(_OPERATORS[type(operator)], _compile(left), _compile(right))
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as test], [ast.Constant(str(label))]):
            if (named := _compile(left)).op == "column":
                return _COMPARISONS[type(test)](level(str(named.params[0]), [label]), constant(0))
        case ast.Compare(left, [test], [right]) if type(test) in _COMPARISONS:
            return _COMPARISONS[type(test)](_compile(left), _compile(right))
        case ast.Call(function, args, []):
            key = re.sub(r"^(np|numpy)\.", "", ast.unparse(function)), len(args)
            if key in _CALLS:
                return _CALLS[key](*map(_compile, args))
    raise _make_error(ast.unparse(node))


def _make_error(code: str) -> UserError:
    allowed = ", ".join(sorted(name for name, _ in _CALLS if name != "I"))
    return UserError(
        f"A formula cannot use {code[:MAX_FACTOR_LENGTH]}: a term may depend on one row only, and "
        "runs no code. Nothing needs scaling or centring. Use C(...), Q(...), arithmetic or "
        f"comparisons inside I(...), or one of: {allowed}."
    )


def _list_columns(value: Expr, ops: tuple[str, ...] = ("column", "level")) -> list[str]:
    names = [str(value.params[0])] if value.op in ops else []
    return names + [name for arg in value.args for name in _list_columns(arg, ops)]


def _is_boolean(value: Expr) -> bool:
    if value.op in ("minimum", "maximum"):
        return all(map(_is_boolean, value.args))
    return value.op in ("less", "at_most", "equal")
