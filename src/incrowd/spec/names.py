"""What a column's name suggests about it. Names are public, so this costs no privacy."""

import re
import unicodedata
from typing import Literal

from incrowd.spec.column_formats import NUMERIC_DATES

_PERSON = (
    "customer|cust|client|cliente|kunden?|user|member|account|acct|person|patient|physician|"
    "subscriber|visitor|shopper|buyer|guest|household|employee|respondent|donor|loyalty|card|"
    "contact|device"
)
_NUMBERED = "id|no|nr|num|number|nummer|key|ref|code"
_ONLY_AN_IDENTIFIER = rf"id|uid|uuid|guid|ssn|cookie|({_PERSON}) ?({_NUMBERED})"
_MAYBE_AN_IDENTIFIER = (
    rf"{_PERSON}|.* (id|uuid|guid)|id .*|(.* )?(e ?mail|phone|mobile|tel|telephone|msisdn|iban)"
    rf"( address| {_NUMBERED.replace('|', '| ')})?"
)
_SHARED_THING = (
    "zip|post|postal|postcode|zipcode|plz|sku|product|item|article|store|shop|branch|campaign|"
    "region|area|city|country|category|plan|offer|coupon|promo|channel|segment|agent|ad|creative|"
    "brand|model|designer|company|vendor|supplier|school|airport|station|title"
)
_CODE = "code|cd|id|key|zip|zipcode|postcode|plz|sku|ean|upc|mcc|naics|sic|fips|store|branch"
PersonalKind = Literal["name", "email", "phone", "address"]
_ROLE = (
    f"{_PERSON.removesuffix('|device')}|"
    "first|last|middle|given|family|full|maiden|nick|sur|fore|f|l|display|screen|legal|"
    "billing|shipping|holder|cardholder|policyholder|owner|applicant|passenger|student|teacher|"
    "doctor|driver|manager|rep|representative|salesperson|agent|staff|author|sender|recipient|"
    "payee|payer|borrower|tenant|spouse|father|mother|parent|child|candidate|participant|player|"
    "reviewer|insured|beneficiary|your|vor|nach|familien|geburts|benutzer|mitarbeiter|patienten|"
    "klant|voor|achter|for|efter|etter|completo|complet|famille|usuario|utilisateur|paciente"
)
_NAME = "name|nom|nombre|nome|naam|namn|navn|nimi"
_PERSONAL_NAMES: dict[PersonalKind, str] = {
    "name": rf"^({_NAME})( \d)?$|\b({_ROLE})( s)? ?({_NAME})( \d)?$"
    rf"|^({_NAME})( (of|de|del|du|do|da|des|di|the))* ?({_ROLE})$"
    r"|\b(prenom|apellidos?|cognome|sobrenome|apelido|imie|nazwisko|jmeno|prijmeni|etunimi|"
    r"sukunimi|ansprechpartner|фамилия|имя|фио|姓名|氏名|名前)\b",
    "email": r"mail|correo|courriel",
    "phone": r"(phone|telef\w*|\b(tel|tlf|mobile?|cell|fax|handy|msisdn|whatsapp|movil|celular|"
    r"cellulare|portable|gsm|contact|telemovel|puhelin|ruf)|телефон|电话|電話)"
    rf"( ?({_NUMBERED}|numero|\d|home|work|office|privat|private|primary|{_PERSON}))*$",
    "address": r"\b(address|addr|street|adresse|adres|anschrift|strasse|direccion|indirizzo|"
    r"endereco|morada)\d?\b",
}
_REGION = "region|country|continent|market|territory|geo|nation|nationality|iso|land|pays|pais"
# Some words name a moment only at the end: `created`, but not `created_accounts`.
_END = r"(?=( (utc|local|unix|epoch|s|sec|ms|millis|us|ns))*$)"
_DATE = (
    r"\w*date|dates|datetime|timestamp|dob|birthday|\w*datum|zeitstempel|fecha|naissance|"
    r"nascita|nascimento|nacimiento|dato|data (di|de|do|da)|"
    r"(day|dt|born|birth|geboren|created|updated|modified|\w+ed (at|on)|^(seen|signup|joined|"
    rf"expiry)|(first|last) (seen|login|visit)){_END}"
)
_TIME = (
    r"utc|unix|epoch|(\w*(time|stamp|zeit)|t|ts|when|at|on|seen|since|start|started|end|ended|"
    "expires|expiry|joined|login|signup|sent|opened|clicked|visited|ordered|purchased|registered|"
    f"zeitpunkt|heure|hora|ora|tijd|tid|czas){_END}"
)
_QUANTITY = (
    "id|key|no|nr|number|count|amount|total|sum|revenue|sales|spend|price|cost|value|balance|"
    "income|salary|pay|volume|cap|views|bytes|steps|per|to date|duration|elapsed|latency|"
    "(life|run|up|air|cpu) ?time|candidate|mandate"
)


def split_words(name: str) -> str:
    """`signupDate` and `Signup_date` both become `signup date`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()))


def is_identifier_name(name: str) -> bool:
    """Whether a column so named can only identify someone, as `customer_id` does."""
    return bool(re.fullmatch(_ONLY_AN_IDENTIFIER, split_words(name)))


def may_be_identifier_name(name: str) -> bool:
    """Whether it may identify someone, if it has many values: `phone` might be yes or no."""
    return not names_shared_thing(name) and bool(
        re.fullmatch(_MAYBE_AN_IDENTIFIER, split_words(name))
    )


def names_shared_thing(name: str) -> bool:
    """Whether many people may well share a code in it, as they share a postcode."""
    return bool(re.search(rf"\b({_SHARED_THING})\b", split_words(name)))


def is_year_name(name: str) -> bool:
    return bool(re.search(r"\b(year|yr|yob|\w*jahr|annee|année|ano|año|anno)\b", split_words(name)))


def is_code_name(name: str) -> bool:
    """Whether its numbers are labels, as those of `Area Code`, `store_id` and `zip` are."""
    is_code = re.search(rf"\b({_CODE})$", split_words(name))
    return bool(is_code) and not may_be_identifier_name(name)


def suggest_personal_kinds(name: str) -> list[PersonalKind]:
    """What a column so named may say about a person. `product name` suggests nothing."""
    words = re.sub(
        "[\u0300-\u036f]", "", unicodedata.normalize("NFD", split_words(name).casefold())
    )
    return [kind for kind, pattern in _PERSONAL_NAMES.items() if re.search(pattern, words)]


def suggests_region(name: str) -> bool:
    return bool(re.search(rf"\b({_REGION})\b", split_words(name)))


def suggest_numeric_dates(name: str) -> tuple[str, ...]:
    """The keys of NUMERIC_DATES that a column so named may hold.

    Serial dates look like ordinary amounts, so they need a name that says "date".
    """
    words = split_words(name)
    if re.search(rf"\b({_QUANTITY})\b", words):
        return ()
    if re.search(rf"\b({_DATE})\b", words):
        return tuple(NUMERIC_DATES)
    if re.search(rf"\b({_TIME})\b", words):
        return tuple(key for key in NUMERIC_DATES if key.startswith("epoch"))
    return ()
