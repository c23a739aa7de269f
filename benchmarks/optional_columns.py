"""How many people a JSON key needs to become a column at ε = 1, and what the selection costs."""

import json
import tempfile
from pathlib import Path

import numpy as np

from incrowd.commands.runner import open_private_job

RUN_COUNT = 10
ORDINARY_KEYS = ["customer_id", *(f"x{n}" for n in range(19))]


def measure_selection(path: Path, person_count: int, holder_count: int) -> tuple[int, int, float]:
    """Runs that keep the ordinary keys in order, runs that keep the optional one, and the cost."""
    records = (
        dict.fromkeys(ORDINARY_KEYS + ["coupon"] * (n < holder_count), n)
        for n in range(person_count)
    )
    path.write_text("\n".join(map(json.dumps, records)))
    runs = []
    for _ in range(RUN_COUNT):
        with open_private_job(path, "benchmark", {"epsilon": 1}, charged=False) as run:
            columns, budget = list(run.table.columns), run.session.budget
            cost = 1 - budget.rho_left / budget.rho
            runs.append((columns[:20] == ORDINARY_KEYS, "coupon" in columns, cost))
    ordinary, optional, costs = zip(*runs, strict=True)
    return sum(ordinary), sum(optional), float(np.median(costs))


if __name__ == "__main__":
    print(f"people, with the optional key: ordinary and optional of {RUN_COUNT} runs, cost in ρ")
    with tempfile.TemporaryDirectory() as directory:
        for counts in ((250, 0), (1000, 0), (5000, 200), (5000, 400)):
            ordinary, optional, cost = measure_selection(Path(directory, "a.jsonl"), *counts)
            print(counts, ordinary, optional, f"{cost:.1%}")
