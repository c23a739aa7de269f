from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from support.noise import make_session

from incrowd.core.accounting import ORDERS, compute_epsilon
from incrowd.core.dpsgd import CLIP_NORM, calibrate_noise, sum_clipped_gradients
from incrowd.core.kernels.partition import Partition
from incrowd.core.registry import compute_total
from incrowd.spec.column_formats import ColumnFormat
from incrowd.spec.expressions import number
from incrowd.spec.queries import Axis, Examples, TrainingSchedule
from incrowd.synthesis.gan.layers import Stage, apply_affine, apply_convolution, initialize_weights

SHAPE = (6, 4, 2)


def axis(name, size):
    return Axis(number(name, ColumnFormat("integer")), size)


def network(layer, example):
    grid = jnp.tanh(apply_convolution(layer, "conv", example, Stage(3, 3, 5, 2)))
    return (
        apply_affine(layer, "out", jnp.tanh(apply_affine(layer, "dense", grid.reshape(-1), 7)), 1)[
            0
        ]
        * 1.6
    )


def reference(weights, example):
    """The same network, by JAX's own convolution."""

    def dense(name, inputs):
        return inputs @ weights[name][:-1] / len(inputs) ** 0.5 + 0.3 * weights[name][-1]

    kernel = weights["conv"][:-1].reshape(3, 3, 2, 5) / 18**0.5
    grid = jax.lax.conv_general_dilated(
        example[None], kernel, (2, 2), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    hidden = jnp.tanh(grid + 0.3 * weights["conv"][-1]).reshape(-1)
    return dense("out", jnp.tanh(dense("dense", hidden)))[0] * 1.6


WEIGHTS = initialize_weights(
    lambda layer: network(layer, jnp.zeros(SHAPE)), np.random.default_rng(0)
)
add_up, gradient = jax.jit(partial(sum_clipped_gradients, network)), jax.jit(jax.grad(reference))


def flatten_tree(tree):
    return np.concatenate([np.ravel(tree[name]) for name in sorted(tree)]).astype(float)


def test_clipped_sum_matches_per_example_gradients():
    rng = np.random.default_rng(1)
    examples = rng.normal(size=(12, *SHAPE)) * np.geomspace(0.01, 3, 12).reshape(-1, 1, 1, 1)
    counted = np.arange(12) != 5
    each = np.array([flatten_tree(gradient(WEIGHTS, example)) for example in examples[counted]])
    lengths = np.linalg.norm(each, axis=1)
    assert lengths.min() < CLIP_NORM < lengths.max()
    expected = np.minimum(1, CLIP_NORM / lengths) @ each
    np.testing.assert_allclose(
        flatten_tree(add_up(WEIGHTS, examples, counted)), expected, atol=1e-5
    )


@given(st.floats(width=32), st.sampled_from([1e-30, 1, 1e4, 1e19, 1e38]), st.integers(0, 47))
def test_gradient_sum_has_sensitivity_one(cell, scale, index):
    examples = np.random.default_rng(2).normal(size=(12, *SHAPE)).astype(np.float32)
    examples[0].flat[index] = cell
    weights = WEIGHTS | {"out": WEIGHTS["out"] * np.float32(scale)}
    sums = [flatten_tree(add_up(weights, examples, np.arange(12) >= first)) for first in (0, 1)]
    assert np.linalg.norm(sums[0] - sums[1]) <= 1


def test_reused_layer_is_rejected():
    def twice(layer, example):
        return layer("w", layer("w", example, 1), 1)[0]

    with pytest.raises(RuntimeError, match="twice"):
        sum_clipped_gradients(twice, {"w": np.ones((1, 1))}, np.ones((2, 1)), np.ones(2, bool))


def integrate_divergence(rate, sigma, order):
    def integrand(x):
        ratio = 1 - rate + rate * np.exp((2 * x - 1) / (2 * sigma**2))
        return np.exp(stats.norm.logpdf(x, scale=sigma) + order * np.log(ratio))

    moment, _ = integrate.quad(integrand, -12 * sigma, order + 12 * sigma, epsabs=0, epsrel=1e-12)
    return np.log(moment) / (order - 1)


@pytest.mark.parametrize(
    ("rate", "rho", "near"), [(0.05, 0.15, 9.4), (0.01, 2.0, 3.5), (1, 0.02, 24)]
)
def test_calibration_matches_numerical_integration(rate, rho, near):
    order = ORDERS[np.searchsorted(ORDERS, near)]
    sigma, charge = calibrate_noise(TrainingSchedule(1000, rate, rho), order, "test")
    assert 0.99 * rho < charge.rho <= rho
    assert charge.divergences()[order == ORDERS] == pytest.approx(charge.rho * order)
    assert 1000 * integrate_divergence(rate, sigma * 0.96, order) > rho * order
    for at in np.searchsorted(ORDERS, [1.5, 2.2, near, 13.7]):
        assert charge.curve[at] >= 1000 * integrate_divergence(rate, sigma, ORDERS[at]) * (1 - 1e-6)


def score_levels(layer, levels):
    """Its gradient says which of 50 levels an example has."""
    return layer("w", (jnp.arange(50) == levels[0, 0]) * 5.0, 1)[0]


def make_step_function(frame, rate, rho, steps, person=None, portions=(1.0,), epsilon=1e9):
    session = make_session(frame, epsilon, person=person)
    schedule = TrainingSchedule(steps, rate, rho or session.budget.rho_left)
    gradients = session.gradients(Examples((axis("x", 50),)), schedule, "test")
    step = gradients.make_step([(score_levels, portion) for portion in portions], chunk=8)
    weights = [{"w": np.zeros((50, 1), np.float32)}] * len(portions)
    sums = np.array([[part["w"][:, 0] for part in step(weights)] for _ in range(steps)])
    with pytest.raises(RuntimeError, match="charged for"):
        step(weights)
    return sums, gradients.sigma, session.budget


def test_batches_are_poisson_sampled():
    sums, _, _ = make_step_function(pl.DataFrame({"x": range(50)}), 0.08, 1e7, 1500)
    taken = sums[:, 0].round()
    sizes = taken.sum(1)
    assert set(taken.ravel()) == {0, 1}
    assert sizes.min() == 0 and sizes.max() > 8
    assert sizes.mean() == pytest.approx(4, rel=0.05)
    assert sizes.var() == pytest.approx(4 * 0.92, rel=0.12)
    assert stats.chisquare(taken.sum(0)).pvalue > 0.01


def test_batch_samples_one_row_per_person():
    frame = pl.DataFrame({"id": [1] * 3000 + [2], "x": [0, 1, 2] * 1000 + [3]})
    taken = make_step_function(frame, 1.0, 1e7, 90, person="id")[0][:, 0].round()
    assert (taken[:, :3].sum(1) == 1).all() and (taken[:, 3] == 1).all()
    assert taken[:, :3].sum(0).min() > 15


def test_gradient_noise_scale_matches_charge():
    nobody = pl.DataFrame({"x": [0]}).clear()
    sums, sigma, budget = make_step_function(nobody, 0.1, None, 100, portions=(3, 1), epsilon=1)
    for part, scale in enumerate((sigma / 0.75**0.5, sigma / 0.25**0.5)):
        assert stats.kstest(sums[:, part].ravel() / scale, "norm").pvalue > 0.01
        assert stats.kstest(sums[:, part].ravel() / scale / 1.3, "norm").pvalue < 1e-6
    [charge] = budget.charges
    assert 0.97 < compute_epsilon(charge.divergences(), budget.delta - budget.key_delta) <= 1


def test_panel_example_marks_missing_periods():
    frame = pl.DataFrame({"id": [7, 8, 7, 8, 8], "t": [2, 1, 0, 99, None], "x": [1, 50, 0, 1, 1]})
    query = Examples((axis("x", 2),), period=axis("t", 3))
    [(matrices, counts)] = compute_total(query, Partition.of(frame, "id"))
    assert matrices[..., 0].tolist() == [[0, 2, 1], [2, 2, 2]]
    assert counts.tolist() == [1, 1]
