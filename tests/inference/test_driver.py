"""The driver of schema inference on an exact session, and on unbinned columns."""

import numpy as np
import polars as pl
from support.noise import make_session

from incrowd.core.backends.local import LocalBackend
from incrowd.core.session import PrivateSession
from incrowd.evaluation.exact import ExactSession
from incrowd.inference.columns import infer_columns
from incrowd.inference.population import PopulationEstimate
from incrowd.io.table import Table
from incrowd.spec.schema import Schema

INDEX = np.arange(6000)
TABLE = pl.DataFrame(
    {
        "amount": np.random.default_rng(0).normal(size=len(INDEX)).round(2),
        "plan": np.where(INDEX < 2, "rare", np.array(["basic", "plus"])[INDEX % 2]),
        "visits": INDEX % 3 * 5,
    }
)


def infer_from(session, names, **options):
    population, budget = PopulationEstimate(len(TABLE), len(TABLE)), session.budget
    weights = dict.fromkeys(names, 1.0)
    return infer_columns(
        session, weights, Schema(), population, budget.rho, budget.delta_left, **options
    )


def test_exact_session_counts_rare_labels():
    session = ExactSession(LocalBackend(Table.of(TABLE)))
    inferred = infer_from(session, ["plan"])
    counts = zip(inferred.encodings["plan"].values, inferred.margins["plan"].counts, strict=True)
    assert {label: round(n) for label, n in counts} == dict(TABLE["plan"].value_counts().rows())
    assert not isinstance(session, PrivateSession)


def test_unbinned_numbers_cost_only_their_type():
    session = make_session(TABLE)
    inferred = infer_from(session, ["amount"], unbinned=["amount"])
    assert (inferred.formats["amount"].kind, inferred.encodings) == ("number", {})
    assert session.budget.rho_left > 0.9 * session.budget.rho


def test_unbinned_levels_omit_rare_labels():
    names = ["plan", "visits"]
    inferred = infer_from(make_session(TABLE), names, unbinned=names, categorical=["visits"])
    assert inferred.encodings["plan"].values == ("basic", "plus")
    assert inferred.encodings["visits"].values == ("0", "5", "10")
