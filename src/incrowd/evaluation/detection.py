"""How well a classifier tells protected rows from real ones, and by which columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from incrowd.arrays import Bools, Floats
from incrowd.errors import UserError
from incrowd.evaluation.features import encode_levels, to_numbers
from incrowd.evaluation.fidelity import MAX_PAIRED_COLUMNS
from incrowd.evaluation.splits import rank_people
from incrowd.spec.values import find_most_common, is_ordered

MAX_ROWS, MIN_ROWS = 20_000, 200  # of each table
_MAX_LEVELS = 2_000
_MAX_PERMUTED_CELLS, _PERMUTED_ROW_RANGE = 40_000, (600, 3_000)  # rows times columns
_MIN_SCORE_Z = 3.0  # below it the score is sampling error, and no column is blamed


@dataclass(frozen=True)
class Detection:
    score: float  # 2 AUC − 1: 0 if the tables cannot be told apart, and 1 if every row can
    rows: int  # of each table
    columns: dict[str, float]  # the loss of score when each is permuted, largest first


def measure_detection(real: pl.DataFrame, protected: pl.DataFrame, person: str | None) -> Detection:
    """Gradient boosting is trained on half of the people of each table, and tested on the rest."""
    rows = min(real.height, protected.height, MAX_ROWS)
    if rows < MIN_ROWS:
        raise UserError(f"Detection needs {MIN_ROWS} rows in each table.")
    # A masked row and its original get the same rank, so that neither is tested on the other.
    orders = [np.argsort(rank_people(f, person), kind="stable")[:rows] for f in (real, protected)]
    names = [name for name in real.columns if name != person][:MAX_PAIRED_COLUMNS]
    samples = real[orders[0]], protected[orders[1]]
    x = np.column_stack([_encode_column(real[n], *(s[n] for s in samples)) for n in names])
    is_protected, is_test = np.arange(2 * rows) >= rows, np.tile(np.arange(rows) >= rows // 2, 2)
    is_varying = ~np.isnan(x[~is_test]).all(0)
    if not is_varying.any():
        return Detection(0.0, rows, {})
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

    x, names = x[:, is_varying], np.compress(is_varying, names).tolist()
    model = HistGradientBoostingClassifier(
        max_iter=60, max_leaf_nodes=15, min_samples_leaf=40, early_stopping=False, random_state=0
    )
    with threadpool_limits(1, "openmp"):  # its threads would spin while other sections run
        model.fit(x[~is_test], is_protected[~is_test])
        test = x[is_test], is_protected[is_test]
        score = _compute_gini(model.decision_function(test[0]), test[1])
        if score < _MIN_SCORE_Z * (4 / (3 * is_test.sum())) ** 0.5:
            return Detection(max(score, 0.0), rows, {})
        return Detection(score, rows, _rank_columns(model.decision_function, *test, names))


def _rank_columns(
    predict: Callable[[Floats], Floats], x: Floats, is_protected: Bools, names: list[str]
) -> dict[str, float]:
    rng = np.random.default_rng(0)
    size = int(np.clip(_MAX_PERMUTED_CELLS / len(names), *_PERMUTED_ROW_RANGE))
    chosen = rng.permutation(len(x))[:size]
    x, shuffled, indices = x[chosen], rng.permutation(x[chosen]), np.arange(len(names))
    baseline, *permuted = (
        _compute_gini(predict(version), is_protected[chosen])
        for version in (np.where(indices == index, shuffled, x) for index in (-1, *indices))
    )
    losses = sorted(zip(baseline - np.array(permuted), names, strict=True), reverse=True)
    return {name: float(loss) for loss, name in losses if loss > 0}


def _encode_column(real: pl.Series, *samples: pl.Series) -> Floats:
    """Numbers as they are, and categories by their rank in the real table."""
    if is_ordered(real):
        return np.concatenate([to_numbers(sample) for sample in samples])
    levels = find_most_common(real, _MAX_LEVELS)
    codes = np.concatenate([encode_levels(sample, levels) for sample in samples]).astype(float)
    # A category that the real table lacks must not share a bin with its rarest ones.
    return np.select([codes < len(levels), codes == len(levels)], [codes, -1.0], np.nan)


def _compute_gini(scores: Floats, is_positive: Bools) -> float:
    ranks, positives = pl.Series(scores).rank().to_numpy(), int(is_positive.sum())
    pairs = ranks[is_positive].sum() - positives * (positives + 1) / 2
    return float(2 * pairs / (positives * (len(scores) - positives)) - 1)
