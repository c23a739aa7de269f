"""The machine-readable statement of what a release promises."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import incrowd
from incrowd.release.guarantee import NOT_PROTECTED, Guarantee
from incrowd.spec.layout import DatabaseLayout, select_qualified
from incrowd.spec.links import describe_links

if TYPE_CHECKING:
    from incrowd.core.budget import Charge
    from incrowd.synthesis.pipeline import Synthesis

CERTIFICATE_FILE = "certificate.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Certificate:
    guarantee: Guarantee
    renyi_order: float
    charges: tuple[Charge, ...]  # by purpose
    synthesis: Synthesis[Any]
    rows: int = 0
    files: Mapping[str, str] = field(default_factory=dict)  # SHA-256 digests by name
    layout: DatabaseLayout | None = None  # of related tables, whose column names are qualified
    tables: Mapping[str, int] = field(default_factory=dict)  # each one's number of rows

    def __post_init__(self) -> None:
        if not self.synthesis.is_private:
            raise TypeError("a synthesis from an exact session cannot be certified")

    @property
    def budget(self) -> list[dict[str, Any]]:
        spent = sum(charge.rho for charge in self.charges)
        return [{"purpose": c.purpose, "rho": c.rho, "share": c.rho / spent} for c in self.charges]

    @property
    def links(self) -> list[str]:
        return describe_links(self.layout) if self.layout else []

    def describe_losses(self) -> list[str]:
        """What the released columns lack."""
        return [
            *(
                f"In {name!r}, about {share:.1%} of rows have a value too rare to be named."
                for name, share in self.synthesis.other_fractions.items()
            ),
            *(
                f"Only one value of {name!r} stood out from the noise; any others are lost."
                for name in self.synthesis.constant_columns
            ),
        ]

    def to_dict(self, is_for_owner: bool = False) -> dict[str, Any]:
        """The content of certificate.json. Only the owner may see unreleased columns' names."""
        synthesis, kept = self.synthesis, list(self.synthesis.columns)
        options = {name: value for name, value in asdict(synthesis.config).items() if value}
        names, schema = list(synthesis.source_columns), dict(synthesis.schema.document)
        if not is_for_owner:
            options.pop("left_out", None)
            options["columns"] = [name for name in synthesis.config.columns if name in kept]
            names, schema = kept, redact_schema(schema, self._find_hidden_columns())
        return {
            "format_version": FORMAT_VERSION,
            "made_by": f"incrowd {incrowd.__version__}",
            **self.guarantee.to_dict(),
            "meaning": self.guarantee.explain(),
            "rows": self.rows,
            **({"tables": dict(self.tables), "links": self.links} if self.layout else {}),
            "accounting": {
                "method": "Rényi differential privacy at one order; rho is the divergence over it",
                "order": self.renyi_order,
                "rho": sum(charge.rho for charge in self.charges),
                "delta_for_category_names": sum(charge.delta for charge in self.charges),
            },
            "budget": self.budget,
            "columns": {
                "kept": kept,
                "dropped": dict(synthesis.dropped) if is_for_owner else {},
                "constant": list(synthesis.constant_columns),
                "rare_category_shares": {
                    n: round(s, 4) for n, s in synthesis.other_fractions.items()
                },
            },
            "relations": [
                asdict(relation) | {"columns": list(relation.columns)}
                for relation in synthesis.relations
            ],
            **synthesis.estimates,
            "notes": list(synthesis.notes),
            "public": {"layout": {"columns": names}, "options": options, "schema": schema},
            "not_protected": list(NOT_PROTECTED),
            "files": dict(self.files),
        }

    def _find_hidden_columns(self) -> set[str]:
        synthesis, schema = self.synthesis, self.synthesis.schema
        if self.layout is None:
            return {*synthesis.source_columns, *schema.columns} - {*synthesis.columns}
        unreleased = {*synthesis.source_columns, *synthesis.config.left_out} - {*synthesis.columns}
        hidden = {n for t in self.tables for n in select_qualified(dict.fromkeys(unreleased), t)}
        released = {name for table in self.layout.tables for name in table.source_columns}
        private = (schema.for_table(table.name).columns for table in self.layout.tables)
        return hidden | {name for columns in private for name in columns if name not in released}


def redact_schema(schema: dict[str, Any], hidden: set[str]) -> dict[str, Any]:
    """Without the declarations and rules that mention a `hidden` column."""
    pattern = re.compile(rf"(?i)(?<!\w)({'|'.join(map(re.escape, hidden)) or '(?!)'})(?!\w)")
    if "columns" in schema:
        schema["columns"] = {
            name: facts
            for name, facts in schema["columns"].items()
            if name not in hidden and not pattern.search(facts.get("derive", ""))
        }
    if "rules" in schema:
        schema["rules"] = [rule for rule in schema["rules"] if not pattern.search(rule)]
    if "tables" in schema:
        tables = schema["tables"].items()
        schema["tables"] = {name: redact_schema(dict(table), hidden) for name, table in tables}
    return schema


def is_system_file(path: Path) -> bool:
    """Whether a file manager made it, merely by showing the directory."""
    return path.name in (".DS_Store", "Thumbs.db", "desktop.ini") and path.is_file()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
