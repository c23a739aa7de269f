import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from incrowd.core.kernels.expressions import compute_norms, evaluate_vectors
from incrowd.core.kernels.factored import FactoredVectors
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import VECTOR_SCALE, _clip_blocks, _clip_to_integers
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import constant, number
from incrowd.spec.glm import AlphaScores, GlmCurvatures, GlmPoint, GlmProblem, GlmScores
from incrowd.spec.queries import Sum

MODELS = [
    *((family, "pooled") for family in ("logit", "linear", "poisson", "negbin")),
    ("linear", "fixed"),
    ("poisson", "fixed"),
    ("poisson", "random"),
]
RNG = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {"who": np.arange(60) // 4, "x": RNG.lognormal(size=60), "y": RNG.integers(0, 2, 60) * 1.0}
)
CELLS = st.none() | st.floats(allow_nan=True, allow_infinity=True)


def point(family, effects, coefficients=(0.1, -0.3), leverage=np.inf, max_score_norm=np.inf):
    x, y = (number(name, ColumnFormat("number")) for name in "xy")
    problem = GlmProblem(family, effects, y, (constant(1), x))
    alpha = 0.7 * problem.has_alpha
    return GlmPoint(problem, np.array(coefficients), alpha, np.eye(2), leverage, max_score_norm)


@pytest.mark.parametrize("model", [m for m in MODELS if "negbin" not in m and "random" not in m])
def test_curvatures_are_slope_of_scores(model):
    rows, here = Partition.of(TABLE, "who"), np.array([0.1, -0.3])

    def gradient(coefficients):
        return evaluate_vectors(GlmScores(point(*model, coefficients)), rows).sum(axis=0)

    slope = [(gradient(here - nudge) - gradient(here + nudge)) / 2e-5 for nudge in 1e-5 * np.eye(2)]
    factors = evaluate_vectors(GlmCurvatures(point(*model)), rows)
    assert factors.T @ factors / 4 == pytest.approx(np.array(slope), abs=1e-5)


def test_weights_bound_logit_score_for_any_outcome():
    for outcome in (0.0, 1.0):
        rows = Partition.of(TABLE.with_columns(y=outcome), None)
        limited = point("logit", "pooled", leverage=0.5, max_score_norm=1.2)
        assert compute_norms(evaluate_vectors(GlmScores(limited), rows)).max() <= 1.2 + 1e-12
        assert compute_norms(
            evaluate_vectors(GlmCurvatures(limited), rows)
        ).max() ** 2 == pytest.approx(0.5)


@pytest.mark.filterwarnings("error")
@given(st.sampled_from(MODELS), st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_another_person_changes_no_bit_of_anyone_elses_vectors(model, cells):
    odd = pl.DataFrame([(-1, *pair) for pair in cells], TABLE.schema, orient="row")
    here = point(*model, leverage=9.0, max_score_norm=2.0)
    for kind in (GlmScores, GlmCurvatures, *[AlphaScores] * here.problem.has_alpha):
        alone = evaluate_vectors(kind(here), Partition.of(TABLE, "who"))
        together = evaluate_vectors(kind(here), Partition.of(pl.concat([odd, TABLE]), "who"))
        assert np.array_equal(alone, together[len(cells) :])


@given(st.sampled_from(MODELS), st.lists(st.tuples(CELLS, CELLS), max_size=5), st.floats(0.01, 9))
def test_compiled_clipping_gives_same_bits_as_numpy(model, cells, clip):
    odd = pl.DataFrame([(-1, *pair) for pair in cells], TABLE.schema, orient="row")
    rows = Partition.of(pl.concat([odd, *[TABLE] * 5]), "who")
    scale = np.linspace(0, VECTOR_SCALE, len(rows))
    for vectors in (GlmScores(point(*model)), GlmCurvatures(point(*model))):
        with np.errstate(all="ignore"):
            expected = _clip_to_integers(evaluate_vectors(vectors, rows), clip, scale)
            blocks = list(_clip_blocks(Sum(vectors, clip), rows, scale, by_person=False))
        assert np.array_equal(np.hstack(blocks), expected)
        assert (np.linalg.norm(expected, axis=0) <= scale).all()


def test_factored_vectors_that_are_not_finite_become_zero_in_any_block():
    columns, factors = np.ones((70, 2500)), np.full(2500, 0.5)
    columns[3, 7], columns[0, 1500], factors[2400] = np.nan, np.inf, 1e200
    clipped = np.hstack(list(FactoredVectors(columns, factors).clip_blocks(100.0, 1000.0)))
    assert np.array_equal(clipped, np.tile(5.0 * ~np.isin(range(2500), (7, 1500, 2400)), (70, 1)))
