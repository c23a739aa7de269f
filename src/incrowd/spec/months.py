"""Month names in the common European languages, as they are written in a date."""

import unicodedata

DEFAULT_MONTH_NAMES = "en-short"
_NAMES = {
    "en-short": "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec",
    "en": "January February March April May June July August September October November December",
    "de": "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
    "de-short": "Jan Feb Mrz Apr Mai Jun Jul Aug Sep Okt Nov Dez",
    "fr": "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "fr-short": "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc.",
    "es": "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre "
    "diciembre",
    "es-short": "ene feb mar abr may jun jul ago sep oct nov dic",
    "it": "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre "
    "dicembre",
    "it-short": "gen feb mar apr mag giu lug ago set ott nov dic",
    "pt": "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro "
    "dezembro",
    "pt-short": "jan fev mar abr mai jun jul ago set out nov dez",
    "nl": "januari februari maart april mei juni juli augustus september oktober november december",
    "nl-short": "jan feb mrt apr mei jun jul aug sep okt nov dec",
    "sv": "januari februari mars april maj juni juli augusti september oktober november december",
    "sv-short": "jan feb mar apr maj jun jul aug sep okt nov dec",
    "da": "januar februar marts april maj juni juli august september oktober november december",
    "no": "januar februar mars april mai juni juli august september oktober november desember",
    "no-short": "jan feb mar apr mai jun jul aug sep okt nov des",
    "pl": "stycznia lutego marca kwietnia maja czerwca lipca sierpnia września października "
    "listopada grudnia",
    "pl-short": "sty lut mar kwi maj cze lip sie wrz paź lis gru",
    "cs": "ledna února března dubna května června července srpna září října listopadu prosince",
    "fi": "tammikuuta helmikuuta maaliskuuta huhtikuuta toukokuuta kesäkuuta heinäkuuta elokuuta "
    "syyskuuta lokakuuta marraskuuta joulukuuta",
}
_SYNONYMS = {"Jänner": "Januar", "Jän": "Jan", "Maerz": "März", "Mär": "Mrz", "setiembre": "sep"}
MONTH_NAMES = {key: tuple(names.split()) for key, names in _NAMES.items()}


def _list_variants(name: str) -> tuple[str, str]:
    """The name in lower case without its full stop, with and without accents."""
    word = name.lower().removesuffix(".")
    return word, unicodedata.normalize("NFKD", word).encode("ascii", "ignore").decode()


def _index_words() -> tuple[dict[str, int], dict[str, tuple[str, ...]]]:
    numbers: dict[str, int] = {}
    keys: dict[str, tuple[str, ...]] = {}
    for key, names in MONTH_NAMES.items():
        for number, name in enumerate(names, 1):
            synonyms = [synonym for synonym, same in _SYNONYMS.items() if same == name]
            for word in {word for text in (name, *synonyms) for word in _list_variants(text)}:
                numbers[word], keys[word] = number, (*keys.get(word, ()), key)
    return numbers, keys


MONTH_NUMBERS, _KEYS_BY_WORD = _index_words()
# Languages share names, so a date votes for the group of all MONTH_NAMES keys that have its month.
MONTH_NAME_GROUPS = tuple(sorted(set(_KEYS_BY_WORD.values())))
MONTH_GROUP_INDICES = {word: MONTH_NAME_GROUPS.index(keys) for word, keys in _KEYS_BY_WORD.items()}
