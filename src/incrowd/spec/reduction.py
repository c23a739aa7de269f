"""Compiles `per_person=`, SQL aggregates over each person's rows, to a step of a view."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sqlglot
from sqlglot import exp
from sqlglot.tokens import TokenType

from incrowd.errors import UserError, require_columns
from incrowd.spec import sql
from incrowd.spec.column_formats import ColumnFormat, Kind
from incrowd.spec.expressions import Expr, cell
from incrowd.spec.views import Reduce, Reducer, View, Where

type Definitions = str | Sequence[str] | Mapping[str, str]

_REDUCERS: dict[str, Reducer] = {
    "sum": "sum", "avg": "mean", "mean": "mean", "min": "min", "max": "max", "count": "count",
}  # fmt: skip
_EXAMPLE = '"spend=sum(amount),orders=count(*),last=max(date)"'


@dataclass(frozen=True)
class Reduction:
    definitions: Mapping[str, str]  # the SQL of each new column
    condition: str | None = None  # on the new columns, which a person must meet

    @classmethod
    def parse(cls, source: Definitions) -> Reduction:
        if isinstance(source, Mapping):
            pairs = [(str(name), str(text)) for name, text in source.items()]
        else:
            texts = [source] if isinstance(source, str) else map(str, source)
            pairs = [item.partition("=")[::2] for text in texts for item in _split_items(text)]
        definitions = {name.strip().strip('"'): text.strip() for name, text in pairs}
        if not all([pairs, *definitions, *definitions.values()]) or len(definitions) < len(pairs):
            raise UserError(
                f"`per_person=` takes a different name for each aggregate, as in {_EXAMPLE}, not "
                f"{source!r}."
            )
        return cls(definitions)

    def take_condition(self, where: str) -> tuple[Reduction, str | None]:
        """This reduction with the conjuncts of `where` that name an aggregate, and the others."""
        names, tree = self.definitions.keys() - self.list_sources(), sql.parse(where).unnest()
        conjuncts = list(tree.flatten()) if isinstance(tree, exp.And) else [tree]
        later = [part for part in conjuncts if names & {*sql.list_columns(part)}]
        if not later:
            return self, where
        earlier = [part for part in conjuncts if part not in later]
        remaining = exp.and_(*earlier).sql() if earlier else None
        return replace(self, condition=exp.and_(*later).sql()), remaining

    def list_sources(self, columns: Collection[str] = ()) -> list[str]:
        """The table's columns that it reads. Other names are those of earlier aggregates."""
        names, earlier = [], set[str]()
        for name, text in [*self.definitions.items(), ("", self.condition or "true")]:
            read = sql.list_columns(sql.parse_syntax(text))
            names += [source for source in read if source in columns or source not in earlier]
            earlier.add(name)
        return list(dict.fromkeys(names))

    def validate(self, columns: Sequence[str]) -> None:
        require_columns(sources := self.list_sources(columns), columns, "`per_person=`")
        self.compile(dict.fromkeys(sources, ColumnFormat("number")))

    def compile(
        self, column_formats: Mapping[str, ColumnFormat], person: str | None = None
    ) -> tuple[View, dict[str, Kind]]:
        """The steps, and the kind of each new column. `column_formats` are those of the sources."""
        formats, outputs = dict(column_formats), dict[str, str]()
        steps: list[tuple[str, Reducer | None, Expr]] = []

        def define(tree: exp.Expr, reducer: Reducer | None) -> str:
            is_numeric = reducer in ("sum", "mean")
            value, kind = sql.compile_value(tree, formats, person, "number" if is_numeric else None)
            name = f"\0{len(steps)}"
            is_count = reducer in ("count", "count_distinct")
            formats[name] = ColumnFormat(
                "integer" if is_count else "number" if is_numeric else kind
            )
            steps.append((name, reducer, value))
            return name

        def replace_node(node: exp.Expr) -> exp.Expr:
            if isinstance(node, exp.Column) and node.name not in formats:
                return exp.column(outputs[node.name])
            if aggregate := _match_aggregate(node):
                return exp.column(define(aggregate[1].transform(replace_node), aggregate[0]))
            return node

        for name, text in self.definitions.items():
            outputs[name] = define(sql.parse_syntax(text).transform(replace_node), None)
        kinds = {name: formats[source].kind for name, source in outputs.items()}
        if not self.condition:
            return (Reduce(tuple(steps), tuple(outputs.items())),), kinds
        test = exp.and_(sql.parse(self.condition), exp.true()).transform(replace_node)
        flag = define(test, None)
        step = Reduce(tuple(steps), (*outputs.items(), (flag, flag)))
        return (step, Where(cell(flag, formats[flag]))), kinds


def _split_items(text: str) -> Iterator[str]:
    """At the commas outside parentheses and quotes."""
    try:
        tokens = sqlglot.tokenize(text)
    except sqlglot.errors.SqlglotError:
        raise UserError(f"`per_person=` has an unclosed quote: {text!r}.") from None
    depth = start = 0
    for token in tokens:
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if token.token_type == TokenType.COMMA and not depth:
            yield text[start : token.start]
            start = token.end + 1
    yield text[start:]


def _match_aggregate(node: exp.Expr) -> tuple[Reducer, exp.Expr] | None:
    """The function of an aggregate, and its operand, which is null in the rows that it skips."""
    if isinstance(node, exp.Filter) and (match := _match_aggregate(node.this)):
        return match[0], exp.If(this=node.expression.this, true=match[1])
    name = sql.get_function_name(node)
    if name not in _REDUCERS and not isinstance(node, exp.AggFunc):
        return None
    operands, reducer = list(node.iter_expressions()), _REDUCERS.get(name)
    if reducer == "count" and operands and isinstance(operands[0], exp.Distinct):
        operands, reducer = operands[0].expressions, "count_distinct"
    elif reducer == "count" and operands in ([], [exp.Star()]):
        operands = [exp.true()]
    if reducer is None or len(operands) != 1:
        raise UserError(
            f"`per_person=` cannot use {node.sql()}. Its aggregates are sum, avg, min, max, count "
            "and count(DISTINCT ...), each of one value."
        )
    return reducer, operands[0]
