"""Resolves `table=` among the tables of a source."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from incrowd.errors import UserError

type TableNames = str | Sequence[str] | None

_MAX_LISTED = 30


def choose_tables(
    requested: TableNames, names: Sequence[str], source: str, aliases: Collection[str] = ()
) -> list[str]:
    """The requested names as `source` spells them. With none, the name of its only table."""
    if not requested:
        if len(names) != 1:
            raise UserError(f"Name the table to read with `table=`. {list_tables(names, source)}")
        return list(names)
    known = [*names, *(alias for alias in aliases if alias not in names)]
    entries = [requested] if isinstance(requested, str) else list(map(str, requested))
    chosen = []
    for entry in entries:
        for name in [entry] if entry in known else map(str.strip, entry.split(",")):
            matches = [name] if name in known else [n for n in known if n.lower() == name.lower()]
            if len(matches) != 1:
                close = get_close_matches(name, known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else list_tables(names, source)
                raise UserError(f"`table=` names {name!r}, but there is no such table. {hint}")
            chosen += matches
    return list(dict.fromkeys(chosen))


def list_tables(names: Sequence[str], source: str) -> str:
    if not names:
        return f"There is no table in {source}."
    remainder = f", and {len(names) - _MAX_LISTED:,} more" * (len(names) > _MAX_LISTED)
    return f"The tables of {source} are: {', '.join(names[:_MAX_LISTED])}{remainder}."
