"""The default generator for a table with one row per person."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from incrowd.spec.encodings import Bins, Encoding
from incrowd.synthesis.context import SynthesisContext
from incrowd.synthesis.marginal.chain import ConditionalDistribution, sample_codes
from incrowd.synthesis.marginal.measurements import ChainVariable
from incrowd.synthesis.marginal.mechanism import MarginalConfig, learn_chain
from incrowd.synthesis.marginal.rare_class import is_rare, split_outer_levels


@dataclass(frozen=True)
class TableGenerator:
    encodings: tuple[Encoding, ...]
    links: tuple[ConditionalDistribution, ...]

    def sample(self, rows: int, rng: np.random.Generator) -> pl.DataFrame:
        codes = sample_codes(self.links, rows, rng)
        return pl.DataFrame(
            [encoding.decode(codes[encoding.name], rng) for encoding in self.encodings]
        )


def fit_table(
    context: SynthesisContext, linked: Sequence[Sequence[str]] = ()
) -> tuple[TableGenerator, float]:
    """Spends the rest of the budget. Targets are drawn last, so that any column can inform them.

    Also returns the best estimate of the number of rows.
    """
    config, encodings, margins = context.config, dict(context.encodings), dict(context.margins)
    if any(is_rare(margins[name]) for name in config.targets if name in encodings):
        for name, encoding in encodings.items():
            if isinstance(encoding, Bins) and name not in config.targets:
                encodings[name], margins[name] = split_outer_levels(encoding, margins[name])
    variables = {name: ChainVariable.of(e, margins[name]) for name, e in encodings.items()}
    last = [variables.pop(name) for name in config.targets if name in variables]
    # Columns that share a rule come first, where no other marginal can distort theirs.
    first = [variables.pop(name) for name in list(variables) if any(name in g for g in linked)]
    stages = [first, list(variables.values()), *([target] for target in last)]
    targets = [target.name for target in last]
    randomized = [config.treatment] if config.treatment else []
    marginal_config = MarginalConfig(stages, targets, randomized, linked)
    model = learn_chain(context.session, marginal_config, context.session.budget.rho_left)
    return TableGenerator(tuple(encodings.values()), model.links), model.rows
