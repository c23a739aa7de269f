"""The vectors whose sums fit a generalised linear model. `core/kernels/glm.py` computes them."""

from dataclasses import dataclass
from typing import Literal, get_args

from incrowd.arrays import Floats
from incrowd.errors import require_choice
from incrowd.spec.expressions import Expr
from incrowd.spec.queries import Vectors

Family = Literal["logit", "linear", "poisson", "negbin"]
Effects = Literal["pooled", "fixed", "random"]


def check_family(family: str | None) -> None:
    require_choice(family or "logit", get_args(Family), "`family=`")


@dataclass(frozen=True)
class GlmProblem:
    """A model to fit. A row takes part if its outcome, its weight and all its terms are finite."""

    family: Family
    effects: Effects
    outcome: Expr
    terms: tuple[Expr, ...]
    weight: Expr | None = None  # multiplies the row's log-likelihood

    @property
    def has_alpha(self) -> bool:
        """Whether the model has a gamma-distributed factor, whose variance is called alpha."""
        return self.family == "negbin" or self.effects == "random"


@dataclass(frozen=True, eq=False)
class GlmPoint:
    """Where a fit stands, and how much weight it gives to unusual rows.

    A row's terms x become z = x @ whitener. Its weight is the largest, up to 1, that keeps its
    curvature within `leverage` and its longest possible logit score within `max_score_norm`.
    No weight depends on the row's own residual, so weighting adds no bias. The problem's own
    `weight` multiplies this one.
    """

    problem: GlmProblem
    coefficients: Floats
    alpha: float
    whitener: Floats
    leverage: float
    max_score_norm: float


@dataclass(frozen=True)
class GlmScores(Vectors):
    """Each row's weighted share of the log-likelihood's gradient."""

    point: GlmPoint


@dataclass(frozen=True)
class GlmCurvatures(Vectors):
    """Vectors whose `OuterProductSum`, at a cap of 1, are the scores' Hessian."""

    point: GlmPoint


@dataclass(frozen=True)
class AlphaScores(Vectors):
    """The log-likelihood's slope in log(alpha), and how fast that slope falls."""

    point: GlmPoint
