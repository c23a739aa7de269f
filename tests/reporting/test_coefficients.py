import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

from incrowd import UserError
from incrowd.reporting.sections.coefficients import build_coefficient_section


def make_table(seed, effect=0.6, rows=1500):
    rng = np.random.default_rng(seed)
    x, job = rng.normal(size=rows), rng.choice(["a", "b<script>"], rows)
    linear_predictor = effect * x + 0.7 * (job == "a")
    return pl.DataFrame(
        {
            "who": np.arange(rows) // 3,
            "x": x,
            "job": job,
            "flag": (rng.logistic(size=rows) < linear_predictor).astype(int),
            "visits": rng.poisson(np.exp(linear_predictor) * rng.gamma(2, 0.5, rows)),
            "spend": linear_predictor + rng.normal(size=rows),
        }
    )


@pytest.mark.parametrize(
    ("outcome", "family", "fit"),
    [
        ("flag", None, smf.logit),
        ("spend", None, smf.ols),
        ("visits", None, smf.poisson),
        ("visits", "negbin", smf.negativebinomial),
    ],
)
def test_errors_match_statsmodels(outcome, family, fit):
    model, frames = f"{outcome} ~ x + job", (make_table(0), make_table(1))
    result = build_coefficient_section(*frames, model, family).data["model"]
    real, protected = (fit(model, frame.to_pandas()).fit() for frame in frames)
    gap = (real.params - protected.params).abs().drop("alpha", errors="ignore")
    assert result["z"] == pytest.approx((gap / real.bse).mean(), rel=0.02)
    assert result["mapd"] == pytest.approx((gap / real.params.abs()).mean(), rel=0.01)


def test_flipped_sign_is_reported_and_text_is_escaped():
    section = build_coefficient_section(
        make_table(0), make_table(1, effect=-0.6), "flag ~ x + job", person="who"
    )
    assert section.data["model"]["signs_lost"] == ["x"]
    assert section.findings[0].grade == "poor"
    assert "<svg" in section.html
    assert "<script>" not in section.html


def test_missing_term_counts_as_zero():
    real = make_table(0)
    result = build_coefficient_section(
        real, real.with_columns(job=pl.lit("a")), "spend ~ job + I(2 * x) + x"
    )
    assert result.data["model"]["signs_lost"] == ["job[T.b<script>]"]
    assert len(result.data["model"]["coefficients"]) == 3


def test_constant_outcome_raises_user_error():
    with pytest.raises(UserError, match="outcome that varies"):
        build_coefficient_section(make_table(0), make_table(1).with_columns(flag=0), "flag ~ x")
