"""What kind of values each column holds, by a noisy vote of its cells among public forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from typing import Literal, get_args

import numpy as np

from incrowd.arrays import Floats
from incrowd.core.session import Measurement
from incrowd.errors import Refusal
from incrowd.inference.noisy_counts import (
    SIGNIFICANT_Z,
    UNDECIDED_Z,
    compute_z_threshold,
    is_significant,
)
from incrowd.inference.session import Session
from incrowd.spec import column_formats as lists
from incrowd.spec.column_formats import (
    ALL_DATE_FORMATS,
    FORMS,
    MAX_DECIMALS,
    TIME_FORMATS,
    VOCABULARIES,
    ColumnFormat,
    DateOrder,
)
from incrowd.spec.expressions import call, date_trait, decimals, form, number, where
from incrowd.spec.months import DEFAULT_MONTH_NAMES, MONTH_NAME_GROUPS, MONTH_NAMES
from incrowd.spec.names import suggest_numeric_dates
from incrowd.spec.queries import Axis, Count
from incrowd.spec.schema import ColumnSchema, Schema

_FIRST_DECIMAL = len(FORMS) + len(VOCABULARIES)
_HUNDREDS = _FIRST_DECIMAL + MAX_DECIMALS + 1
_USUAL_NUMBERS = (FORMS.index("integer"), _HUNDREDS, _FIRST_DECIMAL + 1, _FIRST_DECIMAL + 2)
USUAL_DECIMALS = 6
_FIRST_STAGE_FRACTION = (
    0.8  # of the budget; the rest is for dates and decimal commas, where there are any
)
_USUAL_PRIOR_Z = 1.5  # added to the usual forms of numbers, where no form is significant
_MIN_ORDER_RATIO = 10  # of the votes for the likelier order of day and month to the other's
_MAJORITY = 0.8
_FORM_Z = compute_z_threshold(2)  # few of the absent forms would change the type
_MAX_INVALID_TIMES = 0.01  # more cells like 45:30 make it a column of durations
_PURPOSE = "kinds of column"


@dataclass(frozen=True)
class TypeInference:
    """How to read a column, and what else its cells' forms have shown."""

    column_format: ColumnFormat
    words: tuple[str, ...] = ()  # public words that it seems to hold
    has_text: bool = False  # it holds text besides `words`
    ambiguity: str | None = None  # the refusal's message, where `column_format` is a guess


def infer_types(
    session: Session,
    weights: Mapping[str, float],
    schema: Schema,
    rho: float,
    accepts_ambiguity: bool = False,
) -> dict[str, TypeInference]:
    """Vote on what the schema leaves open, spending at most `rho`, in proportion to `weights`.

    An ambiguous column is refused, unless `accepts_ambiguity` takes its likelier format.
    """

    def measure(
        queries: Mapping[str, list[Count]], fraction: float
    ) -> dict[str, list[Measurement]]:
        total = sum(weights[name] * len(counts) for name, counts in queries.items())
        requests = [(q, rho * fraction * weights[n] / total) for n in queries for q in queries[n]]
        answers = iter(session.measure(requests, _PURPOSE) if requests else ())
        return {name: list(islice(answers, len(queries[name]))) for name in queries}

    voters = [name for name in weights if needs_inference(schema[name])]
    integers = [
        n for n in weights if schema[n].kind == "integer" and _may_have_thousands(schema[n])
    ]
    queries = {name: [_make_form_query(name)] for name in voters}
    queries |= {name: [_make_thousands_query(integers)] for name in integers[:1]}
    answers = measure(queries, _FIRST_STAGE_FRACTION)
    tallies = {name: _tally_forms(answers[name][0]) for name in voters}
    has_commas = any(tally[FORMS.index("comma")] for tally in tallies.values())
    has_commas |= bool(integers) and _denoise(answers[integers[0]][0], keeps_mode=False)[1] > 0
    votes = {name: _decide_type(tallies.get(name), schema[name], has_commas) for name in weights}
    # Semicolons separate cells mostly where the comma is the decimal mark, but not only there.
    has_points = any(tally[_FIRST_DECIMAL:_HUNDREDS].any() for tally in tallies.values())
    if schema.separator == ";" and not has_commas and not has_points:
        for name, tally in tallies.items():
            if votes[name].column_format.is_ordered and _is_mark_ambiguous(tally, schema[name]):
                votes[name] = _guess_decimal_comma(name, tally, schema[name])

    temporal = [name for name in votes if votes[name].column_format.is_temporal]
    queries = {n: _make_detail_queries(n, votes[n].column_format, schema[n]) for n in votes}
    detail_count = sum(map(len, queries.values()))
    unit = (1 - _FIRST_STAGE_FRACTION) / max(detail_count + len(temporal), 1)
    for name, details in measure(queries, unit * detail_count).items():
        column_format = reduce(_apply_details, details, votes[name].column_format)
        votes[name] = replace(votes[name], column_format=column_format)
    queries = {n: _make_trait_queries(n, votes[n].column_format, schema[n]) for n in temporal}
    for name, traits in measure(queries, unit * len(temporal)).items():
        votes[name] = _apply_traits(name, votes[name], traits, schema[name])
    messages = [vote.ambiguity for vote in votes.values() if vote.ambiguity]
    if messages and not accepts_ambiguity:
        raise Refusal("\n".join(messages))
    return votes


def needs_inference(declared: ColumnSchema) -> bool:
    if declared.kind == "number":
        return declared.decimals is None or declared.decimal_mark is None
    return declared.kind is None and declared.date_format is None


def _guess_decimal_comma(name: str, tally: Floats, declared: ColumnSchema) -> TypeInference:
    message = (
        f"The numbers in {name!r} all have three digits after a point or comma, in a file with "
        "semicolons, so thousands cannot be told from decimals. Name the decimal mark in a "
        f'`schema=`: under [columns."{name}"], decimal_mark = "," reads 1.234 as 1234, and '
        'decimal_mark = "." reads 1,234 as 1234.'
    )
    return replace(_decide_type(tally, declared, has_commas=True), ambiguity=message)


def _make_form_query(name: str) -> Count:
    """A cell's form; a number with a decimal point votes for its decimal places instead."""
    value = number(name, ColumnFormat("number"))
    places = decimals(value)
    code = where(form(name).equals(FORMS.index("point")), places + _FIRST_DECIMAL, form(name))
    is_hundreds = form(name).equals(FORMS.index("integer")) * (value >= 100) * (value < 999)
    code = where(is_hundreds, _HUNDREDS, code)
    # Only the name tells epoch seconds or serial dates from amounts and identifiers.
    for numeric in map(lists.NUMERIC_DATES.__getitem__, suggest_numeric_dates(name)):
        amount = value.fill(number(name, ColumnFormat("number", decimal_mark=",")))
        is_date = (amount >= numeric.low) * (amount < numeric.high)
        code = where(is_date, FORMS.index("compact date"), code)
    return Count((Axis(code, _HUNDREDS + 1),))


def _may_have_thousands(declared: ColumnSchema) -> bool:
    is_large = any(bound is None or abs(bound) >= 1000 for bound in (declared.min, declared.max))
    return declared.decimal_mark is None and is_large


def _make_thousands_query(names: Sequence[str]) -> Count:
    """Whether any of a row's declared integers is written like 1.234."""
    marks = (form(name).equals(FORMS.index("point or thousands")) for name in names)
    return Count((Axis(reduce(lambda a, b: call("maximum", a, b), marks), 2),))


def _denoise(noisy: Measurement, keeps_mode: bool = True) -> Floats:
    """The significant counts, and with `keeps_mode` the largest in any case; 0 for the rest."""
    is_kept = is_significant(noisy.values, noisy.sigma, _FORM_Z)
    is_kept.flat[np.argmax(noisy.values)] |= keeps_mode
    return np.where(is_kept, noisy.values.clip(1), 0.0)


def _tally_forms(noisy: Measurement) -> Floats:
    """Numbers split their votes among forms, which get a prior where no form is significant."""
    if (tally := _denoise(noisy, keeps_mode=False)).any():
        return tally
    is_usual = np.isin(np.arange(len(tally)), _USUAL_NUMBERS)
    return _denoise(replace(noisy, values=noisy.values + is_usual * _USUAL_PRIOR_Z * noisy.sigma))


def _decide_type(tally: Floats | None, declared: ColumnSchema, has_commas: bool) -> TypeInference:
    if declared.date_format:
        return TypeInference(ColumnFormat("date", date_format=declared.date_format))
    if tally is None:
        mark = declared.decimal_mark or ("," if has_commas else ".")
        kind = declared.kind if declared.kind in get_args(lists.Kind) else "category"
        words = lists.BOOLEANS if kind == "boolean" else declared.values or ()
        column_format = ColumnFormat(kind, declared.decimals or 0, mark)  # type: ignore[arg-type]
        return TypeInference(column_format, words, has_text=kind == "category" and not words)

    votes = dict(zip(FORMS, tally, strict=False)) | {"hundreds": tally[_HUNDREDS]}
    by_vocabulary, by_places = tally[len(FORMS) : _FIRST_DECIMAL], tally[_FIRST_DECIMAL:_HUNDREDS]
    present = tally.sum() - votes["missing"]
    coded = votes["code"] + votes["padded"]
    wordy = votes["text"] + votes["time"] + coded + by_vocabulary.sum()
    dated = votes["date"] + votes["compact date"]
    has_bounds = declared.min is not None or declared.max is not None
    if declared.kind is None and not has_bounds:
        if not present:
            return TypeInference(ColumnFormat("category"))
        if dated >= _MAJORITY * present:
            return TypeInference(ColumnFormat("date"))
        if votes["time"] >= _MAJORITY * present and coded <= _MAX_INVALID_TIMES * present:
            return TypeInference(ColumnFormat("time"))
        if votes["long integer"] >= present / 2:
            return TypeInference(ColumnFormat("category"), has_text=True)
        if votes["padded"] or wordy + votes["date"] >= _MAJORITY * present:
            words = _list_words(by_vocabulary)
            has_text = bool(present > by_vocabulary.sum() * (1 + 1e-9))
            kind = "boolean" if words == lists.BOOLEANS and not has_text else "category"
            return TypeInference(ColumnFormat(kind), words, has_text)

    mark = declared.decimal_mark or _choose_decimal_mark(votes, float(by_places.sum()), has_commas)
    # Unrounded figures need no more places than most of them have; more would narrow the range.
    usual = max(int(np.searchsorted(np.cumsum(by_places), by_places.sum() / 2)), USUAL_DECIMALS)
    places = min(int(np.flatnonzero(by_places).max(initial=0)), usual)
    if votes["point or thousands" if mark == "." else "comma or thousands"]:
        places = max(places, 3)
    if mark == "," and votes["comma"]:
        places = max(places, 1)
    places = places if declared.decimals is None else declared.decimals
    column_format = ColumnFormat("number" if places or declared.kind else "integer", places, mark)
    return TypeInference(
        column_format, has_text=bool(wordy) and declared.kind is None and not has_bounds
    )


def _list_words(by_vocabulary: Floats) -> tuple[str, ...]:
    chosen = [VOCABULARIES[index] for index in np.flatnonzero(by_vocabulary)]
    # May is a month both in full and in short: the short list settles which.
    short = {words for words in chosen if len(words) == 12 and len(words[0]) == 3}
    chosen = [words for words in chosen if len(words) != 12 or words in short or not short]
    return tuple(dict.fromkeys(word for words in chosen for word in words))


def _choose_decimal_mark(
    votes: Mapping[str, float], point: float, has_commas: bool
) -> Literal[".", ","]:
    if point or votes["comma"]:
        return "," if votes["comma"] > point else "."
    # 523 beside 1.234, with never a 0.5 or a 12.25, is a column of whole thousands.
    if votes["hundreds"] and votes["point or thousands"] != votes["comma or thousands"]:
        return "," if votes["point or thousands"] > votes["comma or thousands"] else "."
    return "," if has_commas else "."


def _is_mark_ambiguous(tally: Floats, declared: ColumnSchema) -> bool:
    """Whether its numbers are like 38.366, with nothing in the column to show the decimal mark."""
    votes = dict(zip(FORMS, tally, strict=False))
    has_evidence = tally[_FIRST_DECIMAL:].any() or votes["comma"]
    has_groups = votes["point or thousands"] or votes["comma or thousands"]
    return bool(has_groups and not has_evidence and _may_have_thousands(declared))


def _make_detail_queries(
    name: str, column_format: ColumnFormat, declared: ColumnSchema
) -> list[Count]:
    """The second vote: how dates and times are written, or the places after a decimal comma."""
    if column_format.kind == "time":
        return [Count((Axis(date_trait(name, "time_format", "ymd"), len(TIME_FORMATS)),))]
    if column_format.is_temporal:
        date_format = date_trait(name, "format", declared.order or "dmy")
        return [] if declared.date_format else [Count((Axis(date_format, len(ALL_DATE_FORMATS)),))]
    if column_format.decimal_mark == "," and column_format.decimals and declared.decimals is None:
        return [Count((Axis(decimals(number(name, column_format)), MAX_DECIMALS + 1),))]
    return []


def _apply_details(column_format: ColumnFormat, answer: Measurement) -> ColumnFormat:
    if column_format.is_temporal:
        formats = TIME_FORMATS if column_format.kind == "time" else ALL_DATE_FORMATS
        return replace(column_format, date_format=formats[int(np.argmax(answer.values))])
    places = int(np.flatnonzero(_denoise(answer)).max())
    return replace(column_format, decimals=max(places, column_format.decimals))


def _make_trait_queries(
    name: str, column_format: ColumnFormat, declared: ColumnSchema
) -> list[Count]:
    """The third vote: a time's resolution, and what its format leaves open."""
    if column_format.kind == "time":
        value, steps = number(name, column_format), list(lists.TIME_RESOLUTIONS.values())
        resolution = sum((call("modulo", value, step) > 0 for step in steps[:-1]), value * 0)
        return [Count((Axis(resolution, len(steps)),))]
    trait = partial(
        date_trait, name, order=declared.order or "dmy", date_format=column_format.date_format
    )
    resolution_axis = Axis(trait("resolution"), len(lists.DATE_RESOLUTIONS))
    if "%a" in column_format.date_format:
        return [Count((Axis(trait("order"), len(lists.DATE_ORDERS)), resolution_axis))]
    month_names = Count((Axis(trait("month_names"), len(MONTH_NAME_GROUPS)),))
    return [Count((resolution_axis,)), *[month_names] * ("%b" in column_format.date_format)]


def _apply_traits(
    name: str, vote: TypeInference, answers: list[Measurement], declared: ColumnSchema
) -> TypeInference:
    date_format, traits = vote.column_format.date_format, np.atleast_2d(_denoise(answers[0]))
    finest = int(np.flatnonzero(traits.sum(axis=0)).max())
    if vote.column_format.kind == "time":
        resolution = list(lists.TIME_RESOLUTIONS)[finest]
        return replace(vote, column_format=replace(vote.column_format, resolution=resolution))
    order: DateOrder = declared.order or "ymd"
    if "%a" in date_format and declared.order is None:
        _, day_first, month_first = traits.sum(axis=1)
        order = "dmy" if day_first > month_first else "mdy"
        if min(day_first, month_first) >= max(day_first, month_first) / _MIN_ORDER_RATIO:
            message = (
                f"In the dates of {name!r}, day and month cannot be told apart. Say which comes "
                f'first in a schema: under [columns."{name}"], order = "dmy" or order = "mdy".'
            )
            order, vote = "dmy", replace(vote, ambiguity=message)
    resolution = lists.DATE_RESOLUTIONS[finest]
    has_time = resolution not in ("month", "day")
    if declared.kind is not None and has_time != (declared.kind == "datetime"):
        resolution, has_time = ("day", False) if has_time else ("second", True)
    column_format = ColumnFormat(
        "datetime" if has_time else "date", 0, ".", order, date_format, resolution
    )
    if answers[1:]:
        column_format = replace(column_format, month_names=_choose_month_names(answers[1]))
    return replace(vote, column_format=column_format)


def _choose_month_names(answer: Measurement) -> str:
    """The list that spells the most dates. Counts that noise could explain are ignored."""
    counts = np.where(answer.values > UNDECIDED_Z * answer.sigma, answer.values, 0)
    scores = {key: counts @ [key in group for group in MONTH_NAME_GROUPS] for key in MONTH_NAMES}
    scores[DEFAULT_MONTH_NAMES] += SIGNIFICANT_Z * answer.sigma
    return max(scores, key=scores.__getitem__)
