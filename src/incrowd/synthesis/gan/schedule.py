"""How the GAN divides its budget and how long it trains. Planning reads this without JAX."""

from incrowd.spec.queries import TrainingSchedule

MARGINALS_SHARE = 0.15  # of what schema inference leaves
PAIRS_SHARE = 0.85  # of DP-SGD's budget; the discriminator's deep path has the rest
ROUNDS = 1200  # of the generator; a panel, whose rounds cost more, has half as many
DISCRIMINATOR_STEPS = 2  # in each round
_MAX_NOISE_MULTIPLIER = 4.0  # above it, a larger batch costs time and gains nothing
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_BATCH_ROWS = 64, 1024, 4096


def make_schedule(people: float, rho: float, periods: int = 1) -> TrainingSchedule:
    """`people` must be a noisy count, or the sampling rate would reveal the true one."""
    steps = DISCRIMINATOR_STEPS * (ROUNDS if periods == 1 else ROUNDS // 2)
    batch_size = _MAX_NOISE_MULTIPLIER * people * (2 * rho / steps) ** 0.5
    batch_size = max(min(batch_size, _MAX_BATCH_SIZE, _MAX_BATCH_ROWS / periods), _MIN_BATCH_SIZE)
    return TrainingSchedule(steps, min(1.0, batch_size / people), rho)
