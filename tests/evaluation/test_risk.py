import numpy as np
import polars as pl
import pytest

import incrowd
from incrowd import UserError
from incrowd.evaluation.attacks.results import NOTICEABLE_RISK, score_attack
from incrowd.evaluation.attacks.risk import measure_risk
from incrowd.io.table import Table
from incrowd.reporting.sections.risk import build_risk_section


def make_customers(seed, rows=900):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.integers(0, 200, rows) for name in "abcd"}
    return pl.DataFrame(
        numbers | {"<b>": rng.choice([*"vwxyz"], rows), "ill": rng.random(rows) < 0.5}
    )


TRAIN, HOLDOUT = make_customers(0), make_customers(1)


def run_attacks(protected, train=TRAIN, holdout=HOLDOUT, **options):
    result = measure_risk(train, protected, holdout, **({"sensitive": ["ill"]} | options))
    return {outcome.attack: outcome for outcome in result.outcomes}


@pytest.mark.parametrize("reference", [None, make_customers(3)])
def test_copy_has_highest_risk_and_fresh_sample_none(reference):
    copied = run_attacks(TRAIN.reverse(), reference=reference)
    assert copied["Membership by nearest neighbours"].risk == copied["Singling out"].risk == 1
    assert min(outcome.low for outcome in copied.values()) > 0.5
    assert max(o.low for o in run_attacks(make_customers(2), reference=reference).values()) < 0.03


def test_spilled_blocks_give_same_risk_as_in_memory_table(monkeypatch):
    masked = incrowd.mask(TRAIN, method="swap", rate=0.1, seed=0).data.with_columns(~pl.col("ill"))
    whole = run_attacks(masked)
    monkeypatch.setattr("incrowd.evaluation.attacks.search._MEMORY_FRACTION", 0)
    blocks = run_attacks(Table(lambda: masked.iter_slices(100), tuple(masked.columns)))
    assert blocks["Singling out"] == whole["Singling out"]
    assert whole["Inferring ill"].risk > 0.2
    for attack, outcome in whole.items():
        assert blocks[attack].risk == pytest.approx(outcome.risk, abs=0.03)


def test_random_attack_has_low_false_alarm_rate():
    rng, is_member = np.random.default_rng(0), np.arange(400) < 200
    guesses = [score_attack("", {"": rng.random(400)}, is_member) for _ in range(400)]
    assert sum(outcome.proved >= NOTICEABLE_RISK for outcome in guesses) <= 2
    assert sum(outcome.low >= NOTICEABLE_RISK for outcome in guesses) > 2


def test_slight_noise_is_rounded_off():
    noise = np.random.default_rng(0).normal(0, 0.1, TRAIN.height)
    noisy = TRAIN.with_columns(pl.col("a", "b", "c", "d") + noise)
    singled = run_attacks(noisy)["Singling out"]
    assert singled.risk == 1
    assert singled.variant.endswith("exactly")


def test_flipped_column_is_flipped_back():
    assert run_attacks(TRAIN.with_columns(~pl.col("ill")))["Inferring ill"].risk == 1


def test_k_anonymity_limits_linking_by_masked_columns_but_not_membership():
    masked = incrowd.mask(TRAIN, method="mondrian", columns="a,b", k=10).data
    result = run_attacks(masked, known=["a", "b"])
    assert 0.03 < result["Linking"].risk < 0.13
    assert result["Membership by nearest neighbours"].risk > 0.9


def test_unmasked_columns_identify_people_without_holdout():
    masked = incrowd.mask(TRAIN, method="mondrian", columns="a,b", k=10, shuffle=True).data
    result = run_attacks(masked, holdout=None)["Exact copies"]
    assert result.variant == "the untouched columns, exactly"
    assert result.risk == TRAIN.drop("a", "b").is_unique().mean()


def test_people_are_counted_once_and_excluded_from_their_reference():
    def visits(frame, first):
        return pl.concat([frame.head(150).with_row_index("who", first)] * 6)

    train, holdout = visits(TRAIN, 0), visits(HOLDOUT, 150)
    fresh = run_attacks(visits(make_customers(2), 0), train, holdout, person="who")
    assert {o.members.trials + o.controls.trials for o in fresh.values()} == {200}
    assert max(o.low for o in fresh.values()) < 0.03
    assert run_attacks(train, train, holdout, person="who")["Singling out"].risk == 1


@pytest.mark.parametrize(
    "frame",
    [
        TRAIN.head(2),
        pl.DataFrame({"x": [1.0] * 9, "empty": pl.Series([None] * 9, dtype=pl.Float64)}),
        pl.DataFrame({"x": [1e300, -1e300, float("inf"), None, 0.5]}),
        pl.DataFrame({"only": [*"abcabc"]}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_tables_give_valid_intervals(frame):
    for outcome in run_attacks(frame, frame, frame.reverse(), sensitive=frame.columns[:1]).values():
        assert 0 <= outcome.low <= outcome.risk <= outcome.high <= 1


def test_risk_section_reports_grades_and_limitations():
    def build_section(protected, holdout=HOLDOUT):
        return build_risk_section(measure_risk(TRAIN, protected, holdout, sensitive=["<b>"]))

    copy, fresh = build_section(TRAIN), build_section(make_customers(2))
    assert (copy.findings[0].grade, fresh.findings[0].grade) == ("poor", "good")
    assert "lower bound" in fresh.findings[0].text
    assert "with the held-out rows" in copy.html
    assert "<b>" not in copy.html
    assert build_section(TRAIN, None).findings[0].grade == "poor"
    assert build_section(make_customers(2), None).findings[0].grade == "unknown"


def test_risk_is_good_only_if_intervals_exclude_serious_risk():
    def build_section(row_count):
        tables = (table.head(row_count) for table in (TRAIN, make_customers(2), HOLDOUT))
        return build_risk_section(measure_risk(*tables))

    small, large = build_section(60), build_section(TRAIN.height)
    assert (small.findings[0].grade, large.findings[0].grade) == ("unknown", "good")
    assert "inconclusive" in small.findings[0].text
    expected = {"Singling out": "good", "Linkability": "good", "Inference": "unknown"}
    assert large.data["risk"]["criteria"] == expected


def test_column_cannot_be_both_known_and_sensitive():
    with pytest.raises(UserError, match="both"):
        run_attacks(TRAIN, known=["ill"])
