"""Opacus's private steps a second in each of its modes. `dpsgd.py` runs this in the peer's Python.

It gets the easier task: ordinary noise, and a batch of fixed size that is already drawn.
"""

import json
import sys
import time
import warnings

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MODES = ("hooks", "ghost", "functorch", "ew")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_network(shape, widths, stages):
    layers, channels = [], 1
    for periods, columns, width, stride in stages:
        padding = (periods // 2, columns // 2)
        layers += [nn.Conv2d(channels, width, (periods, columns), stride, padding), nn.Tanh()]
        channels = width
    layers.append(nn.Flatten())
    size = nn.Sequential(*layers)(torch.zeros(1, 1, *shape[:2])).shape[1]
    for width in widths:
        layers += [nn.Linear(size, width), nn.Tanh()]
        size = width
    return nn.Sequential(*layers, nn.Linear(size, 1), nn.Flatten(0))


def measure_rate(mode, seconds, shape, batch, widths=(), stages=()):
    model, inputs = build_network(shape, widths, stages), torch.randn(batch, 1, *shape[:2])
    model, inputs = model.to(DEVICE), inputs.to(DEVICE)
    criterion, labels = nn.BCEWithLogitsLoss(), torch.ones(batch, device=DEVICE)
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 1e-4),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(inputs), batch),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion
    times = []
    while len(times) < 6 or times[-1] - times[2] < seconds:
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    next(model.parameters()).sum().item()  # waits for the device
    return (len(times) - 3) / (time.perf_counter() - times[2])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    networks, seconds = json.loads(sys.argv[1]), float(sys.argv[2])
    rates = {
        n: {m: measure_rate(m, seconds, **spec) for m in MODES} for n, spec in networks.items()
    }
    print(json.dumps(rates))
