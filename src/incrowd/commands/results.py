"""What every job returns: one result, shown as text, as HTML in a notebook, or as JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from incrowd.blocks import Block, render_html, render_text
from incrowd.errors import UserError


class Result(ABC):
    """Subclasses are frozen dataclasses with `repr=False`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, which `--json` prints."""

    @abstractmethod
    def blocks(self) -> list[Block]:
        """The result for people: paragraphs and tables."""

    def __repr__(self) -> str:
        return render_text(self.blocks())

    def _repr_html_(self) -> str:
        return str(render_html(self.blocks()))


class WithRows(Result):
    """A result whose rows may be many, and so are made only if they are asked for."""

    _rows: Callable[[], Any] | None

    @cached_property
    def data(self) -> Any:
        """The rows, as the caller's kind of frame; for related tables, a dict of frames."""
        if self._rows is None:
            raise UserError("A dry run releases no rows. Run it again without `dry_run=True`.")
        return self._rows()

    def __getstate__(self) -> dict[str, Any]:
        """For another process, the rows go in place of the function that makes them."""
        return vars(self) | ({"data": self.data, "_rows": None} if self._rows else {})
