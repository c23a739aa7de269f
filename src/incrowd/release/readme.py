"""The README that a recipient finds in a release, made from its certificate alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from incrowd.blocks import Block, Bullets, Heading, TextTable, render_markdown
from incrowd.release.certificate import Certificate
from incrowd.release.guarantee import NOT_PROTECTED

README_FILE = "README.md"
_CAVEATS = (
    "Common values and strong relations between columns are kept best. How well depends on ε and "
    "the number of people, and the sender can measure it.",
    "Weak relations, rare categories and extreme values may be absent without notice.",
    "Ordinary p-values and standard errors computed on synthetic rows are too confident: they "
    "leave out the privacy noise.",
)


def render_readme(certificate: Certificate, format: str) -> str:
    return render_markdown(_build_blocks(certificate, format)) + "\n"


def _build_blocks(certificate: Certificate, format: str) -> Iterator[Block]:
    guarantee, estimates = certificate.guarantee, certificate.synthesis.estimates
    yield Heading("Synthetic data with a privacy guarantee", 1)
    if certificate.layout:
        yield from _describe_tables(certificate, certificate.layout.public_tables, format)
    else:
        yield Markup(
            "`data.{}` holds {:,} synthetic rows. They follow the patterns of a real table, but no "
            "row is anyone's record, and a likeness to someone is a coincidence."
        ).format(format, certificate.rows)
    yield Heading("The guarantee", 2)
    yield (
        f"Everything in this directory is differentially private, with ε = {guarantee.epsilon:g} "
        f"and δ = {guarantee.delta:g}."
    )
    yield Bullets(guarantee.explain())
    yield Heading("What is not protected", 2)
    yield Bullets(NOT_PROTECTED)
    yield Heading("Using the rows", 2)
    losses = *certificate.describe_losses(), *guarantee.describe_omitted_rows()
    yield Bullets([*_CAVEATS, *losses, *certificate.synthesis.notes])
    if relations := certificate.synthesis.relations:
        yield Heading("Relations that the rows keep", 2)
        yield "They were found privately. The real table may have exceptions that the noise hid."
        yield Bullets([relation.description for relation in relations])
    if model := estimates.get("model"):
        yield Heading("The model that the rows keep", 2)
        yield (
            f"Fitting {model['formula']} ({model['family']}) to the rows with any ordinary tool "
            "gives these private estimates. Use these 95% intervals, which include both sampling "
            "error and privacy noise, and not the ones that your tool prints."
        )
        yield _tabulate_estimates(model["coefficients"], "term", "estimate", "low", "high")
        if model.get("notes"):
            yield Bullets(model["notes"])
    if lifts := estimates.get("lifts"):
        yield Heading("The experiment", 2)
        yield (
            "Each arm's mean less the control's, with 95% intervals that include both sampling "
            "error and privacy noise."
        )
        yield _tabulate_estimates(lifts, "outcome", "arm", "control", "lift", "low", "high")
    yield Heading("More rows, and checking the files", 2)
    yield Markup(
        "`incrowd sample DIR --rows N --out FILE` draws more rows from `generator.json` at no "
        "further privacy cost; they add no information. `incrowd verify DIR` checks the files "
        "against `certificate.json`, which also says how the budget was spent."
    )


def _describe_tables(certificate: Certificate, public: Sequence[str], format: str) -> list[Block]:
    rows = [
        (f"{name}.{format}", count, "public, and copied" if name in public else "synthetic")
        for name, count in certificate.tables.items()
    ]
    return [
        "The synthetic tables follow the patterns of real ones, but no row is anyone's record, and "
        "a likeness to someone is a coincidence. Their keys are new.",
        TextTable(["File", "Rows", "Content"], rows),
        "The tables are linked by these columns:",
        Bullets(certificate.links),
    ]


def _tabulate_estimates(records: Sequence[Mapping[str, Any]], *keys: str) -> TextTable:
    return TextTable.from_records(
        {key.title(): "open" if record[key] is None else record[key] for key in keys}
        for record in records
    )
