"""Public lists of categories from the ISO standards, so that a rare member needs no selection."""

from collections import defaultdict
from functools import cache
from string import ascii_uppercase

from incrowd.spec.column_formats import MISSING_WORDS

# Many countries' subdivisions share their codes, and each overlap adds noise to the vote.
_CODED_COUNTRIES = ("US", "CA", "AU", "BR", "DE", "CH", "MX")
_MIN_SUBDIVISIONS, _MAX_SUBDIVISIONS = 8, 120
_TERRITORY_TYPE = "Outlying area"  # a list of US states seldom has them
# Where everyday usage differs from the standard's names.
_COUNTRY_ALIASES = (
    *("Russia", "Turkey", "Czech Republic", "Ivory Coast", "Macedonia", "Brunei", "Palestine"),
    *("USA", "UK", "United States of America", "England", "Scotland", "Wales"),
)


@cache
def load_vocabularies() -> tuple[tuple[str, ...], ...]:
    """Each list as the standard writes it, and in its other usual case."""
    import pycountry  # its tables take a while to load

    languages = [language for language in pycountry.languages if hasattr(language, "alpha_2")]
    codes = [
        list(ascii_uppercase),
        [country.alpha_2 for country in pycountry.countries],
        [country.alpha_3 for country in pycountry.countries],
        [currency.alpha_3 for currency in pycountry.currencies],
        [language.alpha_2.upper() for language in languages],
    ]
    countries = [getattr(c, "common_name", c.name) for c in pycountry.countries]
    names = [
        [name.replace(" ", mark) for name in (*countries, *_COUNTRY_ALIASES)] for mark in " -_"
    ]
    names.append([language.name for language in languages])
    by_country = defaultdict(list)
    for subdivision in pycountry.subdivisions:
        if subdivision.parent_code is None and subdivision.type != _TERRITORY_TYPE:
            by_country[subdivision.country_code].append(subdivision)
    for country, subdivisions in sorted(by_country.items()):
        if country in _CODED_COUNTRIES:
            codes.append([subdivision.code.partition("-")[2] for subdivision in subdivisions])
        if _MIN_SUBDIVISIONS <= len(subdivisions) <= _MAX_SUBDIVISIONS:
            names.append([subdivision.name for subdivision in subdivisions])
    lists = [
        *codes,
        *names,
        *([code.lower() for code in words] for words in codes),
        *([name.upper() for name in words] for words in names),
    ]
    return tuple(tuple(sorted(set(words) - set(MISSING_WORDS))) for words in lists)
