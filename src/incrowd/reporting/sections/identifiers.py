"""A risk that needs no attack: real identifiers left in the protected table."""

from collections.abc import Mapping

import polars as pl

from incrowd.reporting.document import Finding, Section, render_callout


def build_identifier_section(
    dtypes: Mapping[str, pl.DataType], shares: Mapping[str, float]
) -> Section | None:
    """`shares` has, for each identifier, the share of protected rows that hold a real one."""
    if not (kept := {name: share for name, share in shares.items() if share}):
        return None
    listed = ", ".join(f"{name} ({share:.1%} of rows)" for name, share in kept.items())
    text = f"The protected table holds real values of {listed}. Remove or replace them."
    # Fresh serial numbers can equal real ones by coincidence; text cannot.
    is_text = any(dtypes[name] == pl.String for name in kept)
    finding = Finding("Identifiers", "poor" if is_text else "fair", text)
    return Section(
        "Identifiers", render_callout(text, finding.grade), {"identifiers": kept}, [finding]
    )
