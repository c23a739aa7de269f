"""The closed language of what a query may compute from a row, or from one person's rows.

An expression gives one number or one text for each row. A missing number is NaN, a boolean
is 0 or 1, and no operation can fail or read another person's rows. `core/kernels/expressions.py`
gives each operation its meaning. SQL compiles to `cell`, `literal` and `apply`, whose values have
a `Kind` and may be null; `spec/functions.py` gives those their meaning.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from incrowd.spec.column_formats import ColumnFormat, Kind

Function = Literal[
    "add", "subtract", "multiply", "divide", "power", "modulo", "minimum", "maximum",
    "abs", "sign", "floor", "round", "sqrt", "exp", "log", "log1p", "log2", "log10", "sin", "cos",
    "less", "at_most", "equal", "is_missing", "where", "fill", "month_number",
]  # fmt: skip
Op = Function | Literal[
    "constant", "text", "number", "field", "level", "form", "date_trait", "decimals", "cut",
    "lookup", "per_person", "position", "lag", "length", "cell", "literal", "apply", "residue",
    "first_text",
    "column",  # a formula's placeholder, which `formula.bind` replaces
]  # fmt: skip
Aggregate = Literal["sum", "mean", "min", "max", "count"]
DateTrait = Literal["format", "order", "resolution", "month_names", "time_format"]


@dataclass(frozen=True)
class Expr:
    op: Op
    args: tuple[Expr, ...] = ()
    params: tuple[Hashable, ...] = ()

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.params))

    def __hash__(self) -> int:  # expressions key the backends' caches
        return self._hash

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return call("subtract", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return call("divide", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return call("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("at_most", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("at_most", other, self)

    def equals(self, other: Operand) -> Expr:
        return call("equal", self, other)

    def clip(self, low: float, high: float) -> Expr:
        """Clamp a number; a missing one stays missing."""
        return call("minimum", call("maximum", self, low), high)

    def fill(self, value: Operand) -> Expr:
        return call("fill", self, value)


Operand = Expr | float


def constant(value: float) -> Expr:
    return Expr("constant", params=(float(value),))


@lru_cache(2**14)  # equal expressions are then mostly one object, and compare at once
def call(function: Function, *args: Operand) -> Expr:
    """A row-wise function of numbers. A comparison with a missing number is 0."""
    return Expr(function, tuple(a if isinstance(a, Expr) else constant(a) for a in args))


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return call("where", condition, then, otherwise)


def text(column: str, literals: Iterable[str] = ()) -> Expr:
    """A cell as trimmed text; missing where it is blank, oversized, or a word for missing that is
    not among `literals`.
    """
    return Expr("text", params=(column, tuple(literals)))


def number(column: str, column_format: ColumnFormat) -> Expr:
    """A cell as a finite number (a date as seconds since 1970); anything else is missing."""
    return Expr("number", params=(column, column_format))


def cell(column: str, column_format: ColumnFormat) -> Expr:
    """A cell as a value of the format's kind; null if it cannot be read as one."""
    return Expr("cell", params=(column, column_format))


def literal(value: Hashable, kind: Kind | None) -> Expr:
    return Expr("literal", params=(value, kind))


def apply(function: str, *args: Expr) -> Expr:
    """One of `functions.FUNCTIONS`, of typed expressions."""
    return Expr("apply", args, (function,))


def field(name: str) -> Expr:
    """A number that a step of the view has derived."""
    return Expr("field", params=(name,))


def level(column: str, values: Iterable[str]) -> Expr:
    """A cell's index in `values`: len(values) for other text, NaN where it is missing."""
    return Expr("level", params=(column, tuple(values)))


def form(column: str) -> Expr:
    """A cell's vote among `column_formats.FORMS` and `column_formats.VOCABULARIES`."""
    return Expr("form", params=(column,))


def date_trait(column: str, trait: DateTrait, order: str, date_format: str = "") -> Expr:
    """A date's vote among the public list that `io/dates.py` has for `trait`."""
    return Expr("date_trait", params=(column, trait, order, date_format))


def decimals(value: Expr) -> Expr:
    """How many decimal places a number needs, up to `column_formats.MAX_DECIMALS`."""
    return Expr("decimals", (value,))


def cut(value: Expr, edges: Iterable[float]) -> Expr:
    """How many of the ascending `edges` are at or below the value."""
    return Expr("cut", (value,), tuple(map(float, edges)))


def lookup(index: Expr, values: Iterable[float]) -> Expr:
    """`values[index]`, missing where `index` is out of range."""
    return Expr("lookup", (index,), tuple(map(float, values)))


def residue(value: Expr, grids: Iterable[tuple[int, int]]) -> Expr:
    """The index of the last (multiple, offset) on which the rounded value lies, or -1."""
    return Expr("residue", (value,), tuple(grids))


def first_text(*choices: tuple[Expr, Expr]) -> Expr:
    """The text `INDEX:KEY` for the first (condition, key) whose condition holds, or else missing.

    A key is a `text` or a number.
    """
    return Expr("first_text", tuple(part for choice in choices for part in choice))


def per_person(aggregate: Aggregate, value: Operand = 1.0) -> Expr:
    """An aggregate of the values that the row's person has, missing ones left out."""
    return Expr("per_person", call("add", value).args, (aggregate,))


def position() -> Expr:
    """The row's index among its person's rows, from 0."""
    return Expr("position")


def lag(value: Expr, rows: int = 1) -> Expr:
    """The value `rows` earlier (later, if negative) among the person's rows, or missing."""
    return Expr("lag", (value,), (rows,))
