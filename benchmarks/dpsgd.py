"""Private steps a second beside Opacus's best mode, on the GPU if there is one.

`dpsgd.py [PYTHON]`, where PYTHON has Opacus. By default it gets an environment of its own.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import peer_python, print_table

from incrowd.core.dpsgd import PrivateGradients
from incrowd.spec.queries import TrainingSchedule
from incrowd.synthesis.gan.layers import Stage, apply_affine, apply_convolution, initialize_weights
from incrowd.synthesis.gan.training import choose_chunk_size

PERSON_COUNT, WARMUP_STEPS = 4000, 30
SECONDS = 2.5  # for each rate
NETWORKS = {
    "dense 64-256-256-1": {"shape": [64], "batch": 256, "widths": [256, 256]},
    "three convolutions on 52 × 7": {
        "shape": [52, 7, 1],
        "batch": 64,
        "stages": [[5, 5, 32, 2], [3, 3, 64, 2], [3, 3, 64, 1]],
    },
}


def measure_rate(shape, batch, widths=(), stages=()):
    """Whole steps a second: sampling, clipping, cryptographic noise and the update."""

    def score(layer, levels):
        hidden = (levels / 8 - 1).reshape(shape)
        for depth, stage in enumerate(stages):
            hidden = jnp.tanh(apply_convolution(layer, f"stage {depth}", hidden, Stage(*stage)))
        hidden = hidden.reshape(-1)
        for depth, width in enumerate(widths):
            hidden = jnp.tanh(apply_affine(layer, f"layer {depth}", hidden, width))
        return apply_affine(layer, "output", hidden, 1)[0]

    rng, cell_count = np.random.default_rng(0), int(np.prod(shape))
    examples = rng.integers(16, size=(PERSON_COUNT, 1, cell_count), dtype=np.int32)
    schedule = TrainingSchedule(10**6, batch / PERSON_COUNT, 1.0)
    gradients = PrivateGradients([(examples, np.ones(PERSON_COUNT, int))], schedule, 1.0, seed=0)
    step = gradients.make_step([(score, 1.0)], choose_chunk_size(batch, shape[0] if stages else 1))
    weights = initialize_weights(lambda layer: score(layer, jnp.zeros(cell_count)), rng)
    update = jax.jit(lambda *trees: jax.tree.map(lambda w, g: w - 1e-4 * g / batch, *trees))
    times = []
    while len(times) <= WARMUP_STEPS or times[-1] - times[WARMUP_STEPS] < SECONDS:
        weights = update(weights, *step([weights]))
        times.append(time.perf_counter())
        if len(times) == WARMUP_STEPS:
            jax.block_until_ready(weights)
    jax.block_until_ready(weights)
    return (len(times) - WARMUP_STEPS) / (time.perf_counter() - times[WARMUP_STEPS - 1])


def main():
    peer = sys.argv[1] if sys.argv[1:] else peer_python("opacus", "torch==2.16.0", "opacus==1.6.0")
    line = [peer, Path(__file__).with_name("dpsgd_opacus.py"), json.dumps(NETWORKS), str(SECONDS)]
    peer_rates = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    rows = []
    for name, network in NETWORKS.items():
        mode, peer_rate = max(peer_rates[name].items(), key=lambda pair: pair[1])
        rate = measure_rate(**network)
        rates = {"steps a second": rate, "Opacus": peer_rate, "its best mode": mode}
        rows.append({"network": name, **rates, "ratio": rate / peer_rate})
    print(jax.devices()[0].device_kind)
    print_table(rows)


if __name__ == "__main__":
    main()
