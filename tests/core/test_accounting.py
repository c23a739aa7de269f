import math

import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from opendp import combinators, domains, measurements, measures, metrics
from opendp.mod import enable_features

from incrowd import UserError
from incrowd.core.budget import Budget, Charge

SETTINGS = [(0.1, 1e-9), (1, 1e-6), (1, 1e-9), (3, 1e-6), (20, 1e-5)]


def make_gaussian(rho):
    enable_features("contrib")
    space = domains.atom_domain(T="i64"), metrics.absolute_distance(T="i64")
    return measurements.make_gaussian(*space, 1 / math.sqrt(2 * rho))


@pytest.mark.parametrize(("epsilon", "delta"), SETTINGS)
def test_budget_matches_opendp_conversion(epsilon, delta):
    budget = Budget(epsilon, delta)
    profile = combinators.make_zCDP_to_approxDP(make_gaussian(budget.rho)).map(1)
    assert 0.998 * epsilon < profile.epsilon(delta - budget.key_delta) <= epsilon


@pytest.mark.parametrize(("epsilon", "delta"), SETTINGS)
def test_gaussian_privacy_loss_is_just_below_epsilon(epsilon, delta):
    accountant = PLDAccountant(value_discretization_interval=epsilon / 1000)
    accountant.compose(GaussianDpEvent(1 / math.sqrt(2 * Budget(epsilon, delta).rho)))
    assert 0.88 * epsilon < accountant.get_epsilon(delta) <= epsilon


def test_selection_charge_matches_opendp():
    enable_features("contrib")
    rho, sensitivity = 0.02, 1000
    pick = measurements.make_noisy_max(
        domains.vector_domain(domains.atom_domain(T="i64")),
        metrics.linf_distance(T="i64"),
        measures.zero_concentrated_divergence(),
        sensitivity / math.sqrt(2 * rho),
    )
    assert pick.map(sensitivity) == pytest.approx(rho)


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=30))
def test_fractions_summing_to_one_exhaust_budget(shares):
    budget = Budget(1, 1e-9)
    for share in shares:
        budget.spend([Charge("part", budget.rho * share / sum(shares))])
    with pytest.raises(RuntimeError, match="overspend"):
        budget.spend([Charge("more", budget.rho * 1e-6)])


@pytest.mark.parametrize("charge", [Charge("x", 0), Charge("x", math.nan), Charge("x", 1e-9, 1e-9)])
def test_invalid_charge_raises(charge):
    with pytest.raises(RuntimeError):
        Budget(1, 1e-9).spend([charge])


@pytest.mark.parametrize(
    ("epsilon", "delta"),
    [(0, 1e-9), (-1, 1e-9), (math.inf, 1e-9), (math.nan, 1e-9), (1, 0), (1, 1)],
)
def test_invalid_epsilon_or_delta_is_refused(epsilon, delta):
    with pytest.raises(UserError, match=r"epsilon|delta"):
        Budget(epsilon, delta)


def test_sub_budget_is_limited_by_itself_and_by_every_parent():
    recorded = []
    budget = Budget(1, 1e-9, recorded.extend)
    rho, delta = budget.rho, budget.delta_left
    child = budget.allocate(rho / 2)
    grandchild = child.allocate(rho)
    grandchild.spend([Charge("first", rho / 4, delta / 2)])
    assert [b.rho_left / rho for b in (budget, child, grandchild)] == pytest.approx(
        [0.75, 0.25, 0.25]
    )
    with pytest.raises(RuntimeError, match="overspend"):
        grandchild.spend([Charge("above the child's limit", rho / 2)])
    budget.spend([Charge("second", 0.7 * rho, delta / 4)])
    assert (child.rho_left / rho, child.delta_left / delta) == pytest.approx((0.05, 0.25))
    for charge in (Charge("above the root's ρ", rho / 8), Charge("above its δ", 1e-9, delta / 2)):
        with pytest.raises(RuntimeError, match="overspend"):
            child.spend([charge])
    assert recorded == budget.charges
    assert [charge.purpose for charge in recorded] == ["first", "second"]
