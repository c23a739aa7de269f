"""`incrowd.audit`: an empirical ε for a method, from repeated attacks on it."""

from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import Any, Unpack

from incrowd import progress
from incrowd.blocks import Block, TextTable
from incrowd.commands.mask import get_method_options, read_exact_input, read_weighted_sample
from incrowd.commands.options import Argument, Data, MethodOptions
from incrowd.commands.results import Result
from incrowd.commands.signatures import command
from incrowd.evaluation.attacks.empirical_epsilon import EmpiricalEpsilon
from incrowd.evaluation.audit.games import Game, PaperRule, run_audit
from incrowd.evaluation.exact_input import NOT_A_RELEASE
from incrowd.evaluation.rerun import AuditContext
from incrowd.methods import Setting, get_method

MIN_PEOPLE = 60


@dataclass(frozen=True, repr=False)
class Audit(Result):
    setting: Setting
    games: tuple[Game, ...]
    paper_rule: PaperRule
    people: int

    @property
    def strongest(self) -> EmpiricalEpsilon:
        attacks = (attack for game in self.games for attack in game.attacks)
        return max(attacks, key=lambda attack: attack.epsilon_low)

    @property
    def epsilon_hat(self) -> float:
        return self.paper_rule.epsilon_hat

    @property
    def epsilon_low(self) -> float:
        return self.strongest.epsilon_low

    @property
    def epsilon_ceiling(self) -> float:
        return max(game.ceiling for game in self.games)

    @property
    def epsilon(self) -> float | None:
        """What the method claims, if anything."""
        return self.setting.epsilon

    @property
    def is_refuted(self) -> bool:
        return self.epsilon is not None and self.epsilon_low > self.epsilon

    def to_dict(self) -> dict[str, Any]:
        return {
            "epsilon_hat": self.epsilon_hat,
            "epsilon_low": self.epsilon_low,
            "epsilon_ceiling": self.epsilon_ceiling,
            "epsilon": self.epsilon,
            "refuted": self.is_refuted,
            "method": self.setting.method.name,
            "options": self.setting.options,
            "people": self.people,
            "attack": self.strongest.attack,
            "paper_rule": asdict(self.paper_rule),
            "games": [asdict(game) for game in self.games],
            "internal": NOT_A_RELEASE,
        }

    def blocks(self) -> list[Block]:
        get_values = attrgetter("auc", "epsilon_hat", "epsilon_low", "epsilon_ceiling")
        header = ("game", "rounds", "attack", "AUC", "ε estimate", "ε at least", "ceiling")
        rows = [
            (game.name, game.rounds, a.attack, *(round(value, 3) for value in get_values(a)))
            for game in self.games
            for a in game.attacks
        ]
        return [
            f"Audit of {self.setting.label} on {self.people:,} people.\n"
            f"Empirical ε, by the paper's likelihood attack: {self.epsilon_hat:.2f}\n"
            f"Lower bound on ε (95%), by the strongest attack: {self.epsilon_low:.2f}\n"
            f"Ceiling, the most that these trials could have shown: {self.epsilon_ceiling:.2f}",
            self._describe_verdict(),
            TextTable(header, rows),
            NOT_A_RELEASE,
        ]

    def _describe_verdict(self) -> str:
        if self.epsilon is None:
            return "This method claims no ε. A lower bound is all that attacks can show."
        if self.is_refuted:
            return f"The claim of ε = {self.epsilon:g} is REFUTED: the attacks prove more."
        if self.epsilon_ceiling <= self.epsilon:
            return f"These trials could not have refuted ε = {self.epsilon:g}. Raise `trials=`."
        return f"The claim of ε = {self.epsilon:g} stands. An audit can only refute it."


@command
def audit(
    data: Argument[Data],
    *,
    method: str,
    target: str | None = None,
    trials: int | None = None,
    outlier_trials: int | None = None,
    rows: int = 15_000,
    jobs: int | None = None,
    **options: Unpack[MethodOptions],
) -> Audit:
    """Attack a method repeatedly, for an empirical ε and a lower bound on the true one.

    Nothing is released and nothing is charged.

    Args:
        method: real, mondrian, swap, noise, copula, marginal, gan or plain-gan.
        target: A synthesizer's target, as in `share`.
        trials: The number of rounds of each game.
        outlier_trials: The number of rounds of the outlier game; 0 skips it.
    """
    setting = get_method(method).setting(get_method_options(options))
    sample = read_weighted_sample(data, rows, options)
    source = read_exact_input(sample, options, target, setting.options.get("sensitive"))
    context = AuditContext(source.task(), source.column_formats, MIN_PEOPLE, "An audit")
    with progress.show_progress():
        results = run_audit(
            context, setting, trials, outlier_trials, options.get("seed") or 0, jobs
        )
    return Audit(setting, *results, context.size)
