"""Cells that are easily misread, and columns of personal values, through whole commands."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
from support.noise import seeded
from support.replay import assert_private, hostile_neighbours, released

import incrowd
from incrowd.spec.months import MONTH_NAMES

ROW_COUNT = 3000
PRIVACY = {"epsilon": 5, "one_row_per_person": True}
CODES = [123456789012345678, 123456789012345679, 9123456789012345671]
EPOCH = datetime(1970, 1, 1)


@pytest.fixture
def rng():
    with seeded():
        yield np.random.default_rng(0)


def share_as_text(columns, directory, **options):
    """Share a CSV file, and return the release's cells as they were written."""
    pl.DataFrame(columns).write_csv(directory / "input.csv")
    output_directory = directory / "release"
    incrowd.share(directory / "input.csv", out=output_directory, report=False, **PRIVACY | options)
    [path] = output_directory.glob("*.csv")
    return pl.read_csv(path, infer_schema=False)


def make_datetimes(rng):
    offsets = rng.integers(0, 365 * 86_400, ROW_COUNT)
    return [datetime(2023, 1, 1) + timedelta(seconds=int(offset)) for offset in offsets]


def make_personal_columns(rng):
    personal = {
        "Customer Name": ["Firstname Lastname1", "Firstname Lastname2"],
        "Nachname": ["Aaa", "Bbb"],
        "prénom": ["Aaa", "Bbb"],
        "reply_to": ["a@example.com", "b@example.org"],
        "reach": ["+49 171 5550123", "(415) 555-0123"],
        "callback": ["+14155550123", "+14155550124"],
        "Telefonnummer": [1715550123, 1715550124],
        "handled_by": ["John Lastname", "Lastname, Maria"],
        "street_address": ["1 Example Road", "2 Example Road"],
    }
    impersonal = {
        "product name": ["Green Tea", "Hand Soap"],
        "campaign_name": ["Spring Sale", "Black Friday"],
        "device_name": ["Pixel 8", "Galaxy S24"],
        "brand": ["John Lastname", "Maria Lastname"],
        "city": ["New York", "San Jose"],
        "phone": ["yes", "no"],
        "email": ["subscribed", "bounced"],
        "mobile_revenue": [2_500_000, 3_500_000],
    }
    cells = {name: rng.choice(pair, ROW_COUNT) for name, pair in (personal | impersonal).items()}
    return pl.DataFrame(cells), list(personal), list(impersonal)


def test_repeated_personal_values_are_dropped_by_private_and_exact_jobs(rng):
    frame, personal, impersonal = make_personal_columns(rng)
    assert incrowd.share(frame, **PRIVACY).data.columns == impersonal
    assert list(incrowd.mask(frame, method="swap").dropped) == personal
    suggestions = incrowd.schema(frame).suggestions
    assert [name for name in frame.columns if suggestions[name]["kind"] == "identifier"] == personal


@pytest.mark.parametrize("name", ["Nachname", "reply_to"])
def test_personal_values_label_no_segment_or_coefficient(rng, name):
    frame = make_personal_columns(rng)[0].with_columns(y=rng.normal(size=ROW_COUNT))
    with pytest.raises(incrowd.Refusal, match=name):
        incrowd.summarize(frame, by=name, **PRIVACY)
    with pytest.raises(incrowd.Refusal, match=name):
        incrowd.regress(frame, f"y ~ {name}", **PRIVACY)


def test_address_among_categories_becomes_other_and_schema_keeps_names(rng, tmp_path):
    columns = {
        "source": rng.choice(["web", "shop", "a@example.com"], ROW_COUNT, p=[0.45, 0.45, 0.1]),
        "name": rng.choice(["tea", "soap"], ROW_COUNT),
    }
    release = share_as_text(columns, tmp_path, schema={"columns": {"name": {"kind": "category"}}})
    assert set(release["source"]) == {"web", "shop", "(other)"}
    assert set(release["name"]) == {"tea", "soap"}


def test_three_digit_groups_in_semicolon_file_need_decimal_mark(rng, tmp_path):
    amounts, path = rng.integers(1000, 99_999, ROW_COUNT), tmp_path / "input.csv"

    def read_amounts(separator, other_cell, **options):
        rows = "".join(f"{amount / 1000:.3f}{separator}{other_cell}\n" for amount in amounts)
        path.write_text(f"amount{separator}other\n{rows}")
        return incrowd.mask(path, method="swap", rate=0, keep="amount", **options).data["amount"]

    with pytest.raises(incrowd.Refusal, match="decimal_mark"):
        read_amounts(";", "a")
    assert incrowd.schema(path).suggestions["amount"]["decimal_mark"] == ","
    schema = {"columns": {"amount": {"decimal_mark": ","}}}
    assert read_amounts(";", "a", schema=schema).to_list() == amounts.tolist()
    assert read_amounts(";", "0,5").to_list() == amounts.tolist()
    assert read_amounts(";", "0.5").to_list() == (amounts / 1000).tolist()
    assert read_amounts(",", "a").to_list() == (amounts / 1000).tolist()


def test_trailing_minus_is_negative_in_release(rng, tmp_path):
    amounts = rng.normal(5, 20, ROW_COUNT)
    cells = [f"{abs(amount):.2f}{'-' if amount < 0 else ''}" for amount in amounts]
    released_amounts = share_as_text({"amount": cells}, tmp_path)["amount"].cast(pl.Float64)
    assert released_amounts.mean() == pytest.approx(amounts.mean(), abs=1.5)


def test_long_codes_stay_exact(rng, tmp_path):
    frame = pl.DataFrame(
        {
            "code": rng.choice(CODES, ROW_COUNT),
            "unique": 10**18 + np.arange(ROW_COUNT),
            "mixed": rng.choice([7, 8, 9, CODES[1]], ROW_COUNT),
            "y": rng.normal(size=ROW_COUNT),
        }
    )
    assert set(share_as_text(frame, tmp_path)["code"]) == set(map(str, CODES))
    assert f"[T.{CODES[1]}]" in repr(incrowd.regress(frame, "y ~ code", **PRIVACY))
    path = tmp_path / "masked.parquet"
    incrowd.mask(tmp_path / "input.csv", method="swap", columns="y", keep="unique", out=path)
    assert pl.read_parquet(path).drop("y").cast(pl.Int64).equals(frame.drop("y"))


@pytest.mark.parametrize(
    ("name", "others", "is_category"),
    [
        ("x", ["EU", "APAC"], True),
        ("x", ["EMEA", "LATAM"], True),
        ("country", ["DE", "CA"], True),
        ("state", ["NY", "CA"], False),
        ("x", ["red", "blue"], False),
        ("x", ["YES", "NO"], False),
        ("x", ["1", "2"], False),
    ],
)
def test_na_is_category_among_region_codes_only(rng, name, others, is_category):
    frame = pl.DataFrame({name: rng.choice(["NA", *others], ROW_COUNT)})
    for result in (incrowd.share(frame, **PRIVACY), incrowd.mask(frame, method="copula", seed=0)):
        column = result.data[name].cast(pl.String)
        count = (column == "NA").sum() if is_category else column.null_count()
        assert count / len(column) == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("missing_share", [0, 0.1])
def test_rare_open_ended_level_is_category(rng, missing_share):
    levels = np.array(["0", "1", "2", "3", "4", "5+", None])
    shares = np.r_[np.array([0.3, 0.3, 0.2, 0.1, 0.09, 0.01]) * (1 - missing_share), missing_share]
    frame = pl.DataFrame({"children": rng.choice(levels, 10_000, p=shares).tolist()})
    private = incrowd.share(frame, epsilon=3, one_row_per_person=True)
    for column in (private.data["children"], incrowd.mask(frame, method="copula").data["children"]):
        assert (column == "5+").sum() / len(column) == pytest.approx(0.01, abs=0.005)
        assert column.null_count() / len(column) == pytest.approx(missing_share, abs=0.015)


def test_times_and_dates_are_released_in_format_of_source(rng, tmp_path):
    def parse_german(cell):
        day, month, year = cell.replace(".", "").split()
        return datetime(int(year), MONTH_NAMES["de"].index(month) + 1, int(day))

    formats = {
        "born": (lambda m: f"{m:%d%m%Y}", lambda cell: datetime.strptime(cell, "%d%m%Y")),
        "ts": (
            lambda m: (m - EPOCH) // timedelta(seconds=1),
            lambda cell: EPOCH + timedelta(seconds=int(cell)),
        ),
        "eventTime": (
            lambda m: (m - EPOCH) // timedelta(milliseconds=1),
            lambda cell: EPOCH + timedelta(milliseconds=int(cell)),
        ),
        "order_date": (
            lambda m: (m - datetime(1899, 12, 30)).days,
            lambda cell: datetime(1899, 12, 30) + timedelta(int(cell)),
        ),
        "Tag": (lambda m: f"{m.day}. {MONTH_NAMES['de'][m.month - 1]} {m.year}", parse_german),
    }
    columns = {name: list(map(write, make_datetimes(rng))) for name, (write, _) in formats.items()}
    columns["clock"] = [f"{n // 4:02}:{n % 4 * 15:02}:00" for n in rng.integers(32, 72, ROW_COUNT)]
    release = share_as_text(columns, tmp_path)
    for name, (_, parse) in formats.items():
        years = [parse(cell).year for cell in release[name]]
        assert years.count(2023) > 0.95 * len(years), name
    assert release["clock"].is_in(columns["clock"]).mean() > 0.97
    suggestions = incrowd.schema(tmp_path / "input.csv").suggestions
    kinds = [facts["kind"] for facts in suggestions.values()]
    assert kinds == ["date", "datetime", "datetime", "date", "date", "time"]
    assert (suggestions["clock"]["min"], suggestions["clock"]["max"]) == (time(8), time(17, 59, 59))


def test_numbers_are_dates_only_by_their_name_or_schema(rng):
    serials = rng.integers(44_927, 45_292, ROW_COUNT)  # the days of 2023
    frame = pl.DataFrame(dict.fromkeys(["day_visitors", "sales_to_date", "x", "date"], serials))
    schema = {"columns": {"x": {"date_format": "spreadsheet"}, "date": {"kind": "integer"}}}
    release = incrowd.share(frame, schema=schema, **PRIVACY).data
    assert release.dtypes == [pl.Int64, pl.Int64, pl.Date, pl.Int64]
    assert abs(release["x"].median().date() - date(2023, 7, 1)) < timedelta(15)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"date_format": "unix"}, "epoch_seconds"),
        ({"date_format": "spreadsheet", "kind": "integer"}, "date_format does not apply"),
        ({"kind": "time", "min": "noon"}, "min must be a time"),
    ],
)
def test_invalid_date_declarations_are_refused(facts, message):
    with pytest.raises(incrowd.UserError, match=message):
        incrowd.mask(pl.DataFrame({"x": [1]}), method="swap", schema={"columns": {"x": facts}})


def test_new_forms_reach_output_only_through_noisy_answers(rng):
    frame = pl.DataFrame(
        {
            "created": rng.integers(16 * 10**8, 17 * 10**8, ROW_COUNT),
            "day": [f"{day} mars 2023" for day in rng.integers(1, 29, ROW_COUNT)],
            "clock": [f"{hour}:30" for hour in rng.integers(8, 18, ROW_COUNT)],
            "region": rng.choice(["NA", "EU"], ROW_COUNT),
            "children": rng.choice(["0", "1", "2+", ""], ROW_COUNT, p=[0.5, 0.4, 0.02, 0.08]),
        }
    )

    def run_job(table):
        return released(incrowd.summarize(table, by=["region", "children"], **PRIVACY))

    def run_share(table):
        return incrowd.share(table, **PRIVACY).data.write_csv()

    assert "2+" in assert_private(run_job, frame, *hostile_neighbours(frame)[:2])["text"]
    assert ",NA," in assert_private(run_share, frame, *hostile_neighbours(frame)[:2])


def test_private_jobs_and_evaluate_refuse_ambiguous_groups_in_semicolon_file(rng, tmp_path):
    amounts, path = rng.integers(1000, 99_999, ROW_COUNT), tmp_path / "input.csv"
    path.write_text("amount;town\n" + "".join(f"{amount / 1000:.3f};a\n" for amount in amounts))
    with pytest.raises(incrowd.Refusal, match="decimal_mark"):
        incrowd.summarize(path, mean="amount", **PRIVACY)
    with pytest.raises(incrowd.Refusal, match="decimal_mark"):
        incrowd.evaluate(path, path)
    schema = {"columns": {"amount": {"decimal_mark": ","}}}
    release = incrowd.share(path, schema=schema, **PRIVACY).data
    assert release["amount"].mean() == pytest.approx(amounts.mean(), rel=0.05)


def test_times_of_day_make_hourly_segments_and_periods(rng, tmp_path):
    minutes = rng.integers(9 * 60, 12 * 60, ROW_COUNT)
    frame = pl.DataFrame({"clock": [f"{minute // 60}:{minute % 60:02}" for minute in minutes]})
    printout = repr(incrowd.summarize(frame, by="clock", **PRIVACY))
    assert all(label in printout for label in ("09:00", "10:00", "11:00"))
    assert "1970" not in printout
    panel = pl.DataFrame(
        {
            "customer_id": np.arange(ROW_COUNT) // 3,
            "clock": ["09:00", "10:00", "11:00"] * (ROW_COUNT // 3),
            "usage": rng.integers(0, 50, ROW_COUNT),
        }
    )
    release = incrowd.share(panel, time="clock", epsilon=5, out=tmp_path / "release")
    assert set(release.data["clock"]) == {"09:00", "10:00", "11:00"}
    with pytest.raises(incrowd.Refusal, match="needs dates"):
        incrowd.share(panel, time="clock", period="day", epsilon=5)


def test_attribution_reads_epoch_times_and_names_no_address_as_channel(rng):
    log = pl.DataFrame(
        {
            "customer_id": np.arange(4 * ROW_COUNT) // 4,
            "timestamp": rng.integers(1_700_000_000, 1_701_000_000, 4 * ROW_COUNT),
            "channel": rng.choice(["ad", "a@example.com"], 4 * ROW_COUNT, p=[0.9, 0.1]),
            "sale": (rng.random(4 * ROW_COUNT) < 0.1).astype(int),
        }
    )
    roles = {"person": "customer_id", "time": "timestamp", "channel": "channel"}
    result = incrowd.attribute(
        log, conversion="sale", method="last", lookback="7d", epsilon=5, **roles
    )
    assert "(other)" in repr(result) and "@" not in repr(result)
