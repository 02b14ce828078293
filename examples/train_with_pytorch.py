"""Train a small network with and without opkernels, and plot both losses and both step times.

    pip install torch matplotlib
    python examples/train_with_pytorch.py [--device cuda] [--steps 200] [-o training.png]

The network learns to remove noise from random blobs, so there is nothing to download.
"""

import argparse
import copy
import statistics
import time

import torch
from matplotlib.figure import Figure
from torch import nn

import opkernels.torch


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 64, 3, stride=2, padding=1), nn.ReLU(),
        nn.Conv2d(64, 64, 7, padding=3, groups=64), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(),
        nn.ConvTranspose2d(64, 3, 4, stride=2, padding=1),
    )  # fmt: skip


def train(model: nn.Module, device: str, steps: int) -> tuple[list[float], list[float]]:
    """Return each step's loss and milliseconds."""
    torch.manual_seed(1)
    optimiser, losses, times = torch.optim.Adam(model.parameters()), [], []
    for _ in range(steps):
        clean = nn.functional.interpolate(torch.randn(16, 3, 8, 8), scale_factor=8, mode="bicubic")
        noisy, clean = (clean + torch.randn_like(clean)).to(device), clean.to(device)
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())  # This waits for the device.
        times.append(1e3 * (time.perf_counter() - start))
    return losses, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("-o", "--output", default="training.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    plain = network().to(options.device, memory_format=torch.channels_last)
    models = {"PyTorch": plain, "opkernels": opkernels.torch.convert(copy.deepcopy(plain))}
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (name, model), style in zip(models.items(), ["-", "--"], strict=True):
        losses, times = train(model, options.device, options.steps)
        print(f"{name}: a last loss of {losses[-1]:.4f}, {statistics.median(times):.1f} ms a step")
        left.semilogy(losses, style, label=name)
        right.plot(range(1, options.steps), times[1:], style)  # The first step compiles.
    left.set(xlabel="Step", ylabel="Loss"), left.legend()
    right.set(xlabel="Step", ylabel="Milliseconds", ylim=0)
    figure.savefig(options.output)


if __name__ == "__main__":
    main()
