"""Finds the links between related tables, from their names, their column names and the schema."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from incrowd.errors import UserError, require_choice, require_columns
from incrowd.spec.layout import (
    INDEX_COLUMN,
    PARENT_COLUMN,
    DatabaseLayout,
    Lookup,
    TableLayout,
    get_count_column,
    get_key_name,
    qualify,
)
from incrowd.spec.names import names_shared_thing, split_words
from incrowd.spec.schema import Schema
from incrowd.spec.unit import Unit, resolve_unit

type Headers = Mapping[str, Sequence[str]]  # each table's column names

_KEY_SUFFIX = "id|uid|uuid|guid|key|no|nr|num|number|nummer|code|ref"
_KEY_NAME = re.compile(
    rf"(?:id|cod|codigo) (.+)|(.+?) (?:{_KEY_SUFFIX})|(\w{{3,}}?)(?:id|key|no|nr|number|nummer)"
)
_TABLE_AFFIX = re.compile(r"^(dim|fact|fct|tbl|stg|raw) | (table|data|dataset|master|\d+)$")
_UNSPENT = "Nothing was spent."


def resolve_database_unit(headers: Headers, schema: Schema, person: str | None) -> Unit:
    """Raise unless `person`, or the private tables' column names, say who the person is."""
    private = {name: headers[name] for name in headers if not schema.get_table(name).public}
    names = {
        _normalize_name(column): column
        for table, columns in reversed(private.items())
        for column in columns
        if column == person or schema.for_table(table)[column].kind in (None, "identifier")
    }
    if person:
        matches = find_columns(person, private, "`person=`")
        table, person = matches[0]
        if _normalize_name(person) == "id":  # each table's `id` is another key
            if len(matches) > 1:
                raise UserError(
                    f"Several tables have a column {person!r}. Name the table of people too, as "
                    f"in `person={qualify(table, person)!r}`. {_UNSPENT}"
                )
            return Unit(qualify(table, person))
        names[_normalize_name(person)] = person
    return resolve_unit(list(names.values()), Schema(), person, False)


def resolve_layout(
    headers: Headers, schema: Schema, person: str, times: Sequence[str] = ()
) -> DatabaseLayout:
    """Raise unless each table has exactly one path to the person."""
    for name, declared in schema.tables.items():
        require_choice(name, headers, "A table of the schema")
        require_columns([declared.key, declared.time], headers[name], f"[tables.{name}]")
        require_columns(declared.references, headers[name], f"[tables.{name}] references")
        for other in filter(None, (declared.parent, *declared.references.values())):
            require_choice(other, headers, f"A table that [tables.{name}] refers to")
    _validate_column_names(headers)
    resolver = _LinkResolver(headers, schema, person)
    resolver.find_keys()
    tables = resolver.build_tree()
    timed = _resolve_times(times, {table.name: table.columns for table in tables})
    tables = [replace(t, time=schema.get_table(t.name).time or timed.get(t.name)) for t in tables]
    return DatabaseLayout(person, tuple(tables), tuple(resolver.public))


def find_columns(name: str, headers: Headers, option: str) -> list[tuple[str, str]]:
    """Each (table, column) that `name` stands for: `table.column`, or a column of any table."""
    pairs = [(table, column) for table, columns in headers.items() for column in columns]
    matches = [pair for pair in pairs if name in (pair[1], qualify(*pair))]
    if not matches:
        known = [qualify(*pair) if "." in str(name) else pair[1] for pair in pairs]
        require_columns([name], dict.fromkeys(known), option)
    return matches


def describe_links(layout: DatabaseLayout) -> list[str]:
    """One line for each link, from the referring column to the key."""

    def locate_key(table: TableLayout, link: str | None) -> str:
        column = next((column for column, name in table.keys if name == link), layout.person)
        return f"the person ({column})" if table.is_implicit else qualify(table.name, column)

    lines = []
    for table in layout.tables:
        if table.parent:
            own, parent = (locate_key(end, table.link) for end in (table, layout[table.parent]))
            lines.append(f"{parent} → {own} (shared)" if table.is_shared else f"{own} → {parent}")
        lines += [
            f"{qualify(table.name, lookup.column)} → {qualify(lookup.table, lookup.key)} (public)"
            for lookup in table.lookups
        ]
    return lines


def _validate_column_names(headers: Headers) -> None:
    """Queries know indices, counts, keys and other tables' columns by these names."""
    reserved = {INDEX_COLUMN, PARENT_COLUMN, *map(get_count_column, headers)}
    reserved |= {*map(get_key_name, headers)}
    reserved |= {qualify(table, name) for table, names in headers.items() for name in names}
    for table, names in headers.items():
        for name in reserved.intersection(names):
            raise UserError(
                f"The table {table!r} has a column {name!r}, and with related tables that name "
                f"means something else. Rename the column. {_UNSPENT}"
            )


def _resolve_times(times: Sequence[str], headers: Headers) -> dict[str, str]:
    timed: dict[str, str] = {}
    for table, column in (pair for n in times for pair in find_columns(n, headers, "`time=`")):
        if timed.setdefault(table, column) != column:
            raise UserError(f"`time=` names two columns of {table!r}. Give one for each table.")
    return timed


def _normalize_name(name: str) -> str:
    """`CustomerID` and `customer_id` are one name."""
    return split_words(name).replace(" ", "")


def _parse_key_noun(column: str) -> str | None:
    """`order` for `order_id`, or None if the name is not that of a key."""
    words = split_words(column)
    match = _KEY_NAME.fullmatch(words)
    return "".join(filter(None, match.groups())) if match else {"sku": "product"}.get(words)


def _is_named_for(table_words: str, noun: str) -> bool:
    noun = noun.replace(" ", "")
    plurals = (noun, f"{noun}s", f"{noun}es", f"{noun}n", f"{noun}en", f"{noun[:-1]}ies")
    return table_words.replace(" ", "") in (*plurals, *["people"] * (noun == "person"))


def _strip_affixes(names: Sequence[str]) -> dict[str, str]:
    """Each table's name as words, without those that all share: `shop_orders_2024` is `orders`."""
    split = [split_words(name).split() for name in names]
    start, end = (
        len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))
        for lists in (split, map(reversed, split))
    )
    if any(len(words) <= start + end for words in split):
        start = end = 0
    stems = (" ".join(words[start : len(words) - end]) for words in split)
    return {name: _TABLE_AFFIX.sub("", stem) for name, stem in zip(names, stems, strict=True)}


@dataclass
class _LinkResolver:
    headers: Headers
    schema: Schema
    person: str

    def __post_init__(self) -> None:
        self.public = [name for name in self.headers if self.schema.get_table(name).public]
        self.private = [name for name in self.headers if name not in self.public]
        self.stems = _strip_affixes(list(self.headers))
        self.own_keys: dict[str, str] = {}  # each table's key column
        self.keys: dict[str, dict[str, str]] = {name: {} for name in self.headers}
        self.person_table: str | None = None

    def list_free_columns(self, table: str) -> list[str]:
        """The columns that are not yet keys. One that is declared a value never becomes one."""
        schema = self.schema.for_table(table)
        free = [column for column in self.headers[table] if column not in self.keys[table]]
        return [column for column in free if schema[column].kind in (None, "identifier")]

    def find_holders(self, column: str) -> dict[str, str]:
        """Each table's free column of this name."""
        name = _normalize_name(column)
        return {
            table: other
            for table in self.headers
            for other in reversed(self.list_free_columns(table))
            if _normalize_name(other) == name
        }

    def get_canonical_name(self, table: str) -> str:
        return self.person if table == self.person_table else get_key_name(table)

    def names_table(self, column: str, table: str) -> bool:
        return _is_named_for(self.stems[table], _parse_key_noun(column) or split_words(column))

    def add_key(self, table: str, column: str) -> None:
        """Make `column` the key of `table`, and link the columns that are named for it."""
        self.own_keys[table] = column
        if _normalize_name(column) == "id":
            holders = {
                other: name
                for other in self.headers
                for name in self.list_free_columns(other)
                if other != table and _parse_key_noun(name) and self.names_table(name, table)
            }
        else:
            holders = self.find_holders(column)
        names = map(_normalize_name, (column, *holders.values()))
        is_person = self.person == qualify(table, column) or _normalize_name(self.person) in names
        if is_person and table in self.public:
            raise UserError(f"{table!r} has a row for each person, so it cannot be public.")
        if is_person:
            self.person_table = self.person_table or table
        name = self.person if is_person else get_key_name(table)
        for other, holder in (holders | {table: column}).items():
            self.keys[other][holder] = name

    def find_keys(self) -> None:
        for table in self.headers:
            named = (name for name in self.headers[table] if qualify(table, name) == self.person)
            if key := next(named, self.schema.get_table(table).key):
                self.add_key(table, key)
        for table in self.headers:
            if table not in self.own_keys and (key := self.find_own_key(table)):
                self.add_key(table, key)
        for table, column in self.find_holders(self.person).items():
            self.keys[table][column] = self.person
        for table in self.private:
            if self.person in self.headers[table]:  # whatever kind the schema declares
                self.keys[table][self.person] = self.person
            for column, target in self.schema.get_table(table).references.items():
                if target not in self.own_keys:
                    raise UserError(f'Give the key of {target!r}: key = "…" in [tables.{target}].')
                name = self.get_canonical_name(target)
                kept = {c: other for c, other in self.keys[table].items() if other != name}
                self.keys[table] = kept | {column: name}
        for table in self.public:
            if self.person in self.keys[table].values():
                raise UserError(f"{table!r} has the person's column, so it cannot be public.")

    def find_own_key(self, table: str) -> str | None:
        columns = self.list_free_columns(table)
        named = [column for column in columns if self.names_table(column, table)]
        candidates = [column for column in named if len(self.find_holders(column)) > 1]
        candidates = [column for column in candidates if _parse_key_noun(column)] or candidates
        candidates += [column for column in columns if _normalize_name(column) == "id"]
        candidates += [column for column in named if _parse_key_noun(column)]
        if table in self.public:
            candidates += [column for column in columns if len(self.find_holders(column)) > 1]
        return next(iter(candidates), None)

    def list_unowned_keys(self, table: str) -> list[dict[str, str]]:
        """The holders of each key that this table shares, and that no table is named for."""
        columns = filter(_parse_key_noun, self.list_free_columns(table))
        shared = (self.find_holders(column) for column in columns)
        private = ({t: c for t, c in holders.items() if t in self.private} for holders in shared)
        return [holders for holders in private if len(holders) > 1]

    def list_parents(self, table: str) -> list[str]:
        """The private tables whose keys this table holds, but for the person's."""
        names = self.keys[table].values()
        return [other for other in self.private if other != table and get_key_name(other) in names]

    def has_person(self, table: str) -> bool:
        return self.person in self.keys[table].values()

    def find_connected(self) -> set[str]:
        """The tables that reach the person by following keys to their owners."""
        connected = set(filter(self.has_person, self.private))
        for _ in self.private:
            connected |= {t for t in self.private if connected & set(self.list_parents(t))}
        return connected

    def link_person_tables(self, root: str | None) -> None:
        """Two tables with the person's column may also be parent and child."""
        tables = [table for table in self.private if self.has_person(table)]
        for table in tables:
            for holders in self.list_unowned_keys(table):
                column, rivals = holders[table], [t for t in holders if t in tables]
                is_stated = any(self.schema.get_table(t).parent for t in rivals)
                is_stated |= any(self.schema.for_table(t)[holders[t]].kind for t in rivals)
                if len(rivals) < 2 or root in rivals or is_stated or names_shared_thing(column):
                    continue
                leading = [t for t in rivals if self.headers[t][0] == holders[t]]
                if len(leading) != 1 or leading[0] in self.own_keys:
                    raise UserError(
                        f"The link on {column!r} is ambiguous: it may be the key of "
                        f"{' or of '.join(map(repr, rivals))}. In a schema, give "
                        f'key = "{column}" under [tables.NAME] for the table with one row for '
                        f'each value, or kind = "identifier" under [columns.{column}] if it links '
                        f"nothing. {_UNSPENT}"
                    )
                self.add_key(leading[0], holders[leading[0]])

    def build_tree(self) -> list[TableLayout]:
        root = self.person_table
        self.link_person_tables(root)
        tree = {root: self.make_table(root)} if root else {self.person: TableLayout(self.person)}
        if not root and self.person in self.headers:
            raise UserError(f"The table {self.person!r} has the person's name. Rename it.")
        while pending := [table for table in self.private if table not in tree]:
            if not (
                self.attach_children(tree, pending)
                or self.attach_shared(tree, pending)
                or self.claim_unowned_keys(tree, pending)
            ):
                raise UserError(
                    f"No key links {pending[0]!r} to the person {self.person!r}. In a schema, "
                    f'give references = {{ COLUMN = "TABLE" }} under [tables.{pending[0]}], or '
                    "public = true if it holds nothing about people; or leave the table out. "
                    + _UNSPENT
                )
        return list(tree.values())

    def attach_children(self, tree: dict[str, TableLayout], pending: list[str]) -> bool:
        root, connected = next(iter(tree)), self.find_connected()
        for table in pending:
            held = self.list_parents(table)
            parents = [other for other in held if other in connected or other in tree]
            parents += [root] * (self.has_person(table) and root not in parents)
            if stated := self.schema.get_table(table).parent:
                parents = [stated] if stated in parents else []
            # The root may refer to a row of its child, such as the customer's last order.
            if not parents or not set(parents) <= tree.keys():
                continue
            layout = DatabaseLayout(self.person, tuple(tree.values()))
            ancestors = {a.name for other in parents for a in layout.list_ancestors(other)}
            parent, *rivals = [other for other in parents if other not in ancestors]
            if rivals:
                raise UserError(
                    f"The parent of {table!r} is ambiguous: it has the keys of {parent!r} and of "
                    f'{rivals[0]!r}. In a schema, give parent = "{parent}" or parent = '
                    f'"{rivals[0]}" under [tables.{table}]. {_UNSPENT}'
                )
            link = get_key_name(parent) if parent in held else self.person
            tree[table] = replace(self.make_table(table), parent=parent, link=link)
            return True
        return False

    def attach_shared(self, tree: dict[str, TableLayout], pending: list[str]) -> bool:
        for table in pending:
            link, stated = get_key_name(table), self.schema.get_table(table).parent
            parents = [t for t in tree if link in tree[t].key_names and stated in (None, t)]
            if len(parents) > 1:
                raise UserError(
                    f"The link to {table!r} is ambiguous: both {parents[0]!r} and {parents[1]!r} "
                    f"refer to it. In a schema, give public = true under [tables.{table}] if it "
                    f'holds nothing about people, or else parent = "{parents[0]}". {_UNSPENT}'
                )
            if parents:
                layout = self.make_table(table)
                tree[table] = replace(layout, parent=parents[0], link=link, is_shared=True)
                return True
        return False

    def claim_unowned_keys(self, tree: dict[str, TableLayout], pending: list[str]) -> bool:
        """Of two tables that share a key, the one nearer to the person is the parent."""
        for table in pending:
            stated = self.schema.get_table(table).parent
            links = [
                (other, column)
                for holders in self.list_unowned_keys(table)
                for other, column in holders.items()
                if other in tree and stated in (None, other)
            ]
            links = [link for link in links if stated or not names_shared_thing(link[1])]
            if len(links) > 1:
                raise UserError(
                    f"The link of {table!r} is ambiguous: it shares "
                    f"{' and '.join(qualify(*link) for link in links)}. In a schema, give "
                    f'key = "{links[0][1]}" under [tables.{links[0][0]}], or the like for its '
                    f"true parent. {_UNSPENT}"
                )
            for parent, column in links:
                self.keys[parent] = {
                    c: name for c, name in self.keys[parent].items() if name != get_key_name(parent)
                }
                self.add_key(parent, column)
                own = self.make_table(parent)
                tree[parent] = replace(tree[parent], keys=own.keys, columns=own.columns)
                return True
        return False

    def make_table(self, name: str) -> TableLayout:
        public = {get_key_name(table): table for table in self.public}
        keys = {column: key for column, key in self.keys[name].items() if key not in public}
        lookups = []
        for column, key in self.keys[name].items():
            if table := public.get(key):
                attributes = tuple(c for c in self.headers[table] if c != self.own_keys[table])
                lookups.append(Lookup(column, table, self.own_keys[table], attributes))
        columns = tuple(column for column in self.headers[name] if column not in keys)
        return TableLayout(
            name, tuple(self.headers[name]), columns, tuple(keys.items()), lookups=tuple(lookups)
        )
