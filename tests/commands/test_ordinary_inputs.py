"""Inputs that are ordinary in practice give the right result in every command that reads a file."""

import gzip
import json
from datetime import date, timedelta
from functools import cache
from unittest import mock

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from support import journeys
from support.noise import SeededNoise, using_noise

import incrowd
from incrowd import UserError

SCRIPT, SUM, RARE = "<script>alert(1)</script>", "=1+1", "fax > post"
PRIVATE = {"epsilon": 20, "delta": 1e-6}
LOG = {"person": "customer_id", "time": "day", "channel": "canal d'accès", "conversion": "bought?"}
ONCE = {"seed": 0, "jobs": 1}
COMMANDS = {
    "share": lambda d, **o: incrowd.share(d, **PRIVATE | o),
    "schema": incrowd.schema,
    "regress": lambda d, model="bought? ~ spend", **o: incrowd.regress(d, model, **PRIVATE | o),
    "summarize": lambda d, **o: incrowd.summarize(d, **PRIVATE | {"mean": "spend"} | o),
    "attribute": lambda d, **o: incrowd.attribute(
        d, conversion_is_touch=True, **PRIVATE | LOG | {"method": "last"} | o
    ),
    "mask": lambda d, **o: incrowd.mask(d, method="mondrian", seed=0, **o),
    "evaluate": lambda d, **o: incrowd.evaluate(d, d, **o),
    "audit": lambda d, **o: incrowd.audit(
        d, trials=1, outlier_trials=0, **ONCE | {"method": "real"} | o
    ),
    "compare": lambda d, **o: incrowd.compare(
        d, repeats=1, **ONCE | {"target": "bought?", "methods": "mondrian:10"} | o
    ),
    "plan": lambda d, **o: incrowd.plan(d, epsilons=[20], trials=1, **o),
}


class NoNoise(SeededNoise):
    """Decimal commas take one more question, which would shift every later draw."""

    def gaussian(self, exact, scale):
        return exact


def run(command, data, noise=SeededNoise, **options):
    with (
        using_noise(noise()),
        mock.patch("incrowd.methods.ExactNoise", noise),
    ):
        return COMMANDS[command](data, **options)


def make_sales(rows):
    rng = np.random.default_rng(0)
    spend = rng.uniform(500, 3000, rows).round(2)
    return pl.DataFrame(
        {
            "customer_id": [f"C{n:05}" for n in range(rows)],
            "day": [date(2023, 6, 1) + timedelta(int(n)) for n in rng.integers(0, 30, rows)],
            "canal d'accès": rng.choice(["café", "paid > search"], rows),
            "spend": spend,
            "bought?": (rng.random(rows) < spend / 4000).astype(int),
        }
    )


# Layouts and formats

SALES = make_sales(280)


def format_lines(separator, amount=str, day="%Y-%m-%d"):
    rows = [(c, f"{d:{day}}", ch, amount(s), str(b)) for c, d, ch, s, b in SALES.iter_rows()]
    return [separator.join(row) + "\r\n" for row in (SALES.columns, *rows)]


def write_european(path):
    rows = format_lines(";", lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")))
    text = "".join(["Ventes de l'été;;;;\r\n\r\n", *rows[:99], ";;;;\r\n", *rows[99:]])
    path.write_bytes(gzip.compress(text.encode("cp1252")))


def write_workbook(path):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([["Sales"], [], SALES.columns, *SALES.iter_rows()]):
            sheet.write_row(index, 0, row)


def write_aligned(path):
    """Runs of spaces, so cells that hold a space are quoted."""
    rows = (line.rstrip().split("\t") for line in format_lines("\t", day="%d/%m/%y"))
    cells = ((f'"{cell}"' if " " in cell else cell for cell in row) for row in rows)
    path.write_text("\n".join("".join(f"{c:<20}" for c in row) for row in cells), "utf-8")


LAYOUTS = {
    "aligned.txt": write_aligned,
    "european.csv.gz": write_european,
    "tabs.txt": lambda path: path.write_bytes(
        "".join(format_lines("\t", day="%Y%m%d")).encode("utf-16")
    ),
    "book.xlsx": write_workbook,
}


def get_comparable_result(command, data):
    """A result without its timings, its entry in the ledger, or the file's name and formats."""
    # The query for the decimal mark spends budget, on which inferred clipping bounds depend.
    bounds = {"columns": {"spend": {"min": 0, "max": 3000}}}
    options = {"mask": {"columns": "day,spend"}, "summarize": {"schema": bounds}}
    result = run(command, data, NoNoise, **options.get(command, {}))
    if command in ("share", "mask"):
        return result.data.select("day", "canal d'accès", "spend").to_dicts()

    def essential(pairs):
        incidental = ("seconds", "total", "toml", "decimal_mark", "order", "sha256")
        return {key: value for key, value in pairs if key not in incidental}

    text = json.dumps(result.to_dict(), default=str)
    return json.loads(text, object_pairs_hook=essential, parse_float=lambda x: f"{float(x):.3g}")


@pytest.fixture(scope="module")
def from_clean_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "clean.csv"
    SALES.write_csv(path)
    return cache(lambda command: get_comparable_result(command, path))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("command", COMMANDS)
def test_any_layout_gives_result_of_clean_file(command, layout, from_clean_file, tmp_path):
    LAYOUTS[layout](tmp_path / layout)
    assert get_comparable_result(command, tmp_path / layout) == from_clean_file(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_file_without_header_is_refused_without_quoting_it(command, tmp_path):
    (tmp_path / "in.csv").write_text("".join(format_lines(",")[1:]), "utf-8")
    with pytest.raises(UserError, match="no header row") as fault:
        run(command, tmp_path / "in.csv")
    assert "C00000" not in str(fault.value)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "schema"])
def test_four_rows_are_refused(command):
    options = {"epsilon": 1} if command in ("share", "regress", "summarize", "attribute") else {}
    with pytest.raises(UserError, match=r"(?i)too few|needs?( at least)? \d+|the 4 rows"):
        run(command, SALES.head(4), **options)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "schema"])
def test_ambiguous_date_order_is_refused(command):
    days = pl.Series([f"{1 + n % 12:02}/{1 + n % 11:02}/23" for n in range(SALES.height)])
    options = {"regress": {"model": "bought? ~ day"}, "summarize": {"by": "day"}}.get(command, {})
    with pytest.raises(UserError, match="dmy"):
        run(command, SALES.with_columns(day=days), **options)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "attribute"])
def test_table_without_numbers_is_accepted(command):
    words = SALES.select("canal d'accès", pl.col("bought?").replace_strict({0: "lost", 1: "won"}))
    options = {"regress": {"model": "bought? ~ ."}, "summarize": {"mean": "bought?"}}
    unit = {"one_row_per_person": True} if command in ("share", "regress", "summarize") else {}
    result = run(command, words, **options.get(command, {}), **unit)
    assert "nan" not in repr(result).lower().split()
    if command in ("share", "mask"):
        assert set(result.data["bought?"]) == {"lost", "won"}


# One table with every awkward kind of column

NAMED = ["customer_id", "name", "phone", "e-mail"]


def make_edge_cases(rows):
    rng = np.random.default_rng(1)
    minutes, has_loan = rng.uniform(20, 300, rows).round(1), rng.random(rows) < 0.4
    gaps = rng.choice(["NULL", "NA", " "], rows)
    return make_sales(rows).with_columns(
        pl.col("day").dt.strftime("%d/%m/%y"),
        pl.Series("canal d'accès", [RARE] * 2 + [*rng.choice([SCRIPT, SUM, "a > b"], rows - 2)]),
        pl.Series("spend", (rng.random(rows) > 0.89) * rng.lognormal(3, 0.7, rows)).round(2),
        pl.Series("name", [f"Secret Person{n}" for n in range(rows)]),
        pl.Series("phone", [f"555-01{n:05}" for n in range(rows)]),
        pl.Series("e-mail", [f"secret{n}@example.com" for n in range(rows)]),
        pl.lit(7).alias("constant"),
        pl.lit(None, pl.String).alias("empty"),
        pl.Series("area code", rng.choice([408, 415, 510], rows)),
        pl.Series("days since", np.where(rng.random(rows) < 0.8, -1, rng.integers(1, 400, rows))),
        pl.Series("loan", has_loan),
        pl.Series("term", np.where(has_loan, rng.integers(1, 9, rows).astype(str), gaps)),
        pl.Series("founded", [f"16{10 + n % 50}-03-01T10:00:00+02:00" for n in range(rows)]),
        pl.Series("minutes", minutes),
        pl.Series("charge", (0.17 * minutes).round(2)),
        pl.Series("twin", rng.integers(0, 2, rows)),
        pl.Series("star", rng.integers(0, 2, rows)),
        pl.Series("pattern", rng.integers(0, 2, rows)),
    )  # fmt: skip


EDGE_CASES = make_edge_cases(3000)
SPECIAL_NAMES = ["loan_2", "*_", "^a$_"]


def write_edge_cases(path, rows):
    path.write_text(rows.write_csv().replace("twin,star,pattern", "loan,*,^a$", 1), "utf-8")
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_edge_cases(tmp_path_factory.mktemp("large") / "in.csv", EDGE_CASES)


@pytest.fixture
def small(tmp_path):
    return write_edge_cases(tmp_path / "in.csv", EDGE_CASES.head(280))


def assert_outputs_escaped(directory):
    """No one is named in any file, and no category has become a script or a formula."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    for path in files:
        text = path.read_text("utf-8")
        assert not any(word in text for word in ("ecret", "555-01", "C000")), path
        assert path.suffix != ".html" or SCRIPT not in text
        assert path.suffix != ".csv" or not any(start + SUM in text for start in ',\n"')


def assert_columns_preserved(synthetic):
    assert synthetic.columns[-3:] == SPECIAL_NAMES
    assert not set(NAMED) & set(synthetic.columns)
    assert set(synthetic["constant"].cast(int)) == {7}
    assert synthetic["empty"].count() == 0
    assert {SCRIPT, SUM, "a > b"} <= set(synthetic["canal d'accès"])
    assert synthetic["day"].is_between(date(2023, 6, 1), date(2023, 6, 30)).mean() > 0.98
    assert synthetic["founded"].dt.year().is_between(1600, 1670).all()


def test_share_keeps_each_kind_of_column(large, tmp_path):
    release = run("share", large, out=tmp_path / "out" / "release")
    synthetic, real = release.data, EDGE_CASES
    assert_columns_preserved(synthetic)
    assert_outputs_escaped(tmp_path / "out")
    assert all(repr(name) in repr(release) for name in NAMED)
    assert set(synthetic["area code"]) == {408, 415, 510}
    for name, spike, share in (("spend", 0, 0.89), ("days since", -1, 0.8)):
        assert (synthetic[name] == spike).mean() == pytest.approx(share, abs=0.02)
        assert synthetic[name].mean() == pytest.approx(real[name].mean(), rel=0.2)
    assert synthetic["term"].dtype == pl.Int64
    assert (synthetic["term"].is_null() != synthetic["loan"]).mean() > 0.98
    assert np.corrcoef(synthetic["minutes"], synthetic["charge"])[0, 1] > 0.9
    report = json.loads((tmp_path / "out" / "release.internal" / "report.json").read_text("utf-8"))
    assert report["columns"]["tvd1"] < 0.05


def test_share_leaves_out_300_000_distinct_values():
    row = pl.int_range(300_000)
    table = pl.select(remark=pl.format("called about {}", row), flag=row % 2)
    release = run("share", table, rows=100, one_row_per_person=True)
    assert release.data.columns == ["flag"]
    assert "'remark'" in repr(release)


def test_schema_infers_each_kind_and_quotes_no_identifier(large, tmp_path):
    facts = run("schema", large, out=tmp_path / "draft.toml").suggestions
    assert_outputs_escaped(tmp_path)
    assert [name for name in facts if facts[name]["kind"] == "identifier"] == NAMED
    assert facts["canal d'accès"]["values"] == [SCRIPT, SUM, "a > b"]
    assert facts["term"] == {"kind": "integer", "min": 1, "max": 8, "missing": True}
    assert (facts["day"]["order"], facts["founded"]["min"].year) == ("dmy", 1610)


def test_regress_accepts_special_names_and_collinear_columns(large):
    fit = run("regress", large, model="term ~ `canal d'accès` + C(`area code`) + `^a$_` + loan_2")
    assert fit.to_dict()["rows"] == pytest.approx(EDGE_CASES["loan"].sum(), rel=0.05)
    assert "a column of the model is missing" in repr(fit)
    assert sum("area code" in term for term in fit.params) == 2
    both = run("regress", large, model="bought? ~ minutes + charge + constant")
    assert "a column of the model is missing" not in repr(both)
    probabilities = np.asarray(both.predict(large))
    assert np.abs(probabilities - EDGE_CASES["bought?"].mean()).max() < 0.1


def test_summarize_keeps_codes_spikes_and_missing_values(large, tmp_path):
    means = "spend,days since,term,constant,*_"
    table = run("summarize", large, by="area code", mean=means).table
    assert table["area code"].to_list() == ["408", "415", "510", "(all)"]
    truth = [EDGE_CASES["spend"].mean(), EDGE_CASES["days since"].mean(), 4.5, 7, 0.5]
    assert [table[f"{n}_mean"][-1] for n in means.split(",")] == pytest.approx(truth, rel=0.08)
    table = run("summarize", large, by="canal d'accès,empty", out=tmp_path / "out").table
    assert {SCRIPT, SUM, "a > b"} <= set(table["canal d'accès"])
    assert_outputs_escaped(tmp_path)


def test_attribute_preserves_names_with_rare_channel(large, tmp_path):
    table = run("attribute", large, method="last,logistic,markov", out=tmp_path / "out").table
    assert set(table["channel"]) == {SCRIPT, SUM, "a > b"}
    assert_outputs_escaped(tmp_path)


def test_attribute_gives_stable_credit_when_few_convert():
    log, _ = journeys.simulate_log(30_000, periods=10, base_rate=0.002)
    assert 0.002 < log["conversion"].sum() / 30_000 < 0.006
    exact, *private = (
        journeys.attribute(log, epsilon, seed, method="logistic,last").table.sort(
            "method", "channel"
        )
        for seed, epsilon in enumerate([journeys.NOISELESS_EPSILON, 5, 5, 5])
    )
    for table in private:
        assert exact["conversions"].is_between(table["low"], table["high"]).all()
        assert (table["conversions"] - exact["conversions"]).abs().max() < log[
            "conversion"
        ].sum() / 5


def test_mask_gives_every_class_k_members_with_missing_as_value(large, tmp_path):
    masked = run("mask", large, k=10, out=tmp_path / "out.csv")
    assert_columns_preserved(masked.data)
    assert_outputs_escaped(tmp_path)
    assert masked.data.group_by(masked.data.columns).len()["len"].min() >= 10


def test_evaluate_gives_copy_full_fidelity_and_high_risk(small, tmp_path):
    report = run("evaluate", small, target="canal d'accès", out=tmp_path / "out").report
    assert_outputs_escaped(tmp_path / "out")
    assert report["columns"]["tvd1"] == 0
    assert max(attack["risk"] for attack in report["risk"]["attacks"]) > 0.9


def test_audit_puts_copy_at_ceiling(small):
    result = run("audit", small)
    assert result.epsilon_low == result.epsilon_ceiling > 2


def test_compare_ranks_copy_as_riskiest(small, tmp_path):
    methods = "swap:0.5,noise:0.5,copula,mondrian:10,marginal:20"
    result = run("compare", small, methods=methods, out=tmp_path / "out").to_dict()
    assert_outputs_escaped(tmp_path / "out")
    real, *others = result["settings"]
    assert len(others) == 5
    assert real["risk"] > 0.9 > others[-1]["risk"]


def test_plan_measures_finite_loss(small, tmp_path):
    points = run("plan", small, goal=1e-6, out=tmp_path / "out").points
    assert_outputs_escaped(tmp_path / "out")
    assert all(0 < point.loss < 0.5 for point in points)
