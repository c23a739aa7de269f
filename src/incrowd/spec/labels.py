"""What a column's labels show about it, given each label's number of rows or people.

Private jobs pass the labels and noisy counts that a search has released, so these judgements are
post-processing. Exact jobs pass every label.
"""

import polars as pl

from incrowd.spec.column_formats import OPEN_ENDED
from incrowd.spec.names import (
    PersonalKind,
    names_shared_thing,
    suggest_personal_kinds,
    suggests_region,
)

NOT_ALWAYS_MISSING = ("NA",)
_MIN_PERSONAL_FRACTION = 0.25
_MIN_WORD_FRACTION, _MIN_SCALE_COVERAGE, _MAX_SCALE_NUMBERS = 0.02, 0.85, 30
_NUMBER = r"^[\p{Sc}(+-]*\s?[\d.,][\d.,\s'’]*[\p{Sc}%)]*$"
_EMAIL = r"[^\s@]+@[^\s@]+\.\pL{2,}"
_EXTENSION = r"(?: ?(?:x|ext\.?) ?\d+)?"
# International, North American, and national with a trunk prefix and separators.
_PHONE = (
    r"^(?:tel:)?(?:\(?\+[1-9](?:[ ()./-]{0,2}\d){7,14}"
    r"|(?:(?:00)?1[ .-]?)?(?:\(\d{3}\) ?\d{3}[ .-]?|\d{3}[ -]\d{3}[ -]|\d{3}\.\d{3}\.)\d{4}"
    r"|\(?0[1-9]\d{0,4}\)?(?: ?[/-] ?| )\d(?: ?\d){6,8}|0[1-9](?:[.-]\d\d){4}|0[5-9]0-\d{4}-\d{4})"
    rf"{_EXTENSION}$"
)
_CONTACT = f"{_EMAIL}|{_PHONE}"
_GIVEN_NAMES = """
aaron adam ahmed alain alan albert alberto alejandro alessandro alex alexander ali alice amanda amy
ana anders andrea andreas andrew angela anja ann anna anne anthony antonio ashley barbara ben
benjamin betty birgit bob brandon brenda brian camille carlos carmen carol carolyn catherine charles
chiara chris christian christina christine christopher claire claudia cynthia daniel daniela david
deborah debra dennis diane dieter donald donna dorothy edward elena elizabeth emily emma eric erik
erika eva fatima felix fernando francesca francesco francisco frank françois gary george giovanni
giulia giuseppe gregory hannah hans heather helen henry ingrid isabel isabelle ivan jack jacob
jacques james jan jane janet jason javier jean jeffrey jennifer jerry jessica joão johan johannes
john jonas jonathan jorge jose josé joseph joshua juan julia julie justin jürgen karen karl
katarzyna katherine kathleen kelly kenneth kevin kimberly klaus larry lars laura lauren lea lena
linda lisa luca lucas lucia luis lukas manuel marc marco margaret maria maría marie mario mark marta
martin mary matthew maurice max megan melissa michael michel michelle miguel mike mohamed mohammed
monika muhammad nancy nathalie nicholas nicolas nicole noah olga oliver olivia pablo pamela paolo
patricia patrick paul pedro peter petra philippe pierre pieter piotr priya rachel rahul raymond
rebecca richard robert roberto ronald ruth ryan sabine samantha samuel sandra sara sarah scott sean
sharon shirley simon sofia sophie stefan stephanie stephen steve steven susan susanne sven thomas
tim timothy tom tomasz tyler ursula uwe wei william wolfgang
"""
_GIVEN_NAME = f"(?i:{'|'.join(_GIVEN_NAMES.split())})"
_SURNAME = r"(?:\p{Ll}{2,3} ){0,2}\p{Lu}[\pL'’.-]*"
_FULL_NAME = (
    rf"^(?:(?:Mrs?|Ms|Miss|Dr|Herr|Frau|Mme|Sra?)\.?|{_GIVEN_NAME})(?: {_SURNAME}){{1,3}}$"
    rf"|^{_SURNAME}, (?:(?:Mrs?|Ms|Miss)\. |{_GIVEN_NAME}\b)"
)
# What a label must contain to be what its column's name suggests: `phone` may be yes or no.
_PATTERNS: dict[PersonalKind, str] = {
    "name": r"\pL",
    "email": "@",
    "phone": r"(?:\d\D{0,3}){7}",
    "address": r"\d.*\pL{3}|\pL{3}.*\d",
}
_FLAG = r"(?i)^(?:yes|no|y|n|true|false|t|f|ja|nein|oui|non|s[ií])\.?$"
_REGION = r"(?i)^(?:EU|EUR|EMEA|APAC|APJ|ASIA|LATAM|MENA|MEA|ANZ|DACH|ROW|EUROPE)$"
_US_STATES = (
    "AK AL AR AZ CA CO CT DC DE FL GA HI IA ID IL IN KS KY LA MA MD ME MI MN MO MS MT NC ND NE NH "
    "NJ NM NV NY OH OK OR PA PR RI SC SD TN TX UT VA VT WA WI WV WY"
)


def find_contacts(labels: pl.Series) -> pl.Series:
    """Whether each label is an e-mail address or a phone number, whatever its column is called."""
    return labels.str.contains(_CONTACT)


def is_personal(name: str, labels: pl.Series, counts: pl.Series) -> bool:
    """Whether the column `name` holds people's names, addresses or phone numbers."""
    patterns = [_CONTACT, *(_PATTERNS[kind] for kind in suggest_personal_kinds(name))]
    if not names_shared_thing(name):  # a brand may be called after its founder
        patterns.append(_FULL_NAME)
    matches = labels.str.contains("|".join(f"(?:{pattern})" for pattern in patterns))
    personal_count = counts.filter(matches & ~labels.str.contains(_FLAG)).sum()
    return float(personal_count) > _MIN_PERSONAL_FRACTION * float(counts.sum())


def is_mixed_scale(labels: pl.Series, counts: pl.Series, total: float) -> bool:
    """Whether a column of `total` rows is like 1, 2, 3+, and not numbers with a stray word."""
    is_word = ~labels.str.contains(_NUMBER)
    has_words = float(counts.filter(is_word).sum()) > max(1, _MIN_WORD_FRACTION * total)
    is_short = (~is_word).sum() <= _MAX_SCALE_NUMBERS
    is_covered = float(counts.sum()) >= _MIN_SCALE_COVERAGE * total
    return is_short and is_covered and (has_words or labels.str.contains(OPEN_ENDED).any())


def find_literals(name: str, labels: pl.Series) -> tuple[str, ...]:
    """Those of NOT_ALWAYS_MISSING that are categories, as `NA` is among regions and countries.

    Among words, numbers and US states, it is R's missing value.
    """
    others = labels.filter(~labels.is_in(NOT_ALWAYS_MISSING) & ~labels.str.contains(_FLAG))
    codes = others.filter(others.str.contains(r"^[A-Z]{2,5}$"))
    if not len(others):
        return ()
    if others.str.contains(_REGION).any() and 2 * len(codes) >= len(others):
        return NOT_ALWAYS_MISSING
    is_coded = 2 * len(codes) > len(others) and (codes.str.len_chars() == 2).any()
    is_state = len(codes.filter(codes.is_in(_US_STATES.split()))) > 0.9 * len(codes)
    return NOT_ALWAYS_MISSING if is_coded and (suggests_region(name) or not is_state) else ()
