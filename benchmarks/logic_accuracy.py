"""Accuracy of hardened gate networks on Fashion-MNIST, against the gates that are left after simplification."""

import argparse
import dataclasses
import itertools
import time

import torch
from common import report
from logic_baselines import batches
from torch.nn import functional

from rulebound import logic
from rulebound.problems import images

VALIDATION = 10_000  # The last training images. All settings were chosen on them.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Seven fitted thresholds, batches of 128 and Adam with cosine decay."""

    widths: list[int]
    options: dict = dataclasses.field(default_factory=dict)  # For the network; with `channels`, a ConvLogicNet.
    steps: int = 8000
    learning_rate: float = 0.05
    shifted: float = 0  # The share of batches that are moved by up to one pixel.
    straight_through: float = 0  # The last share of the steps.
    at_least: float | None = None


TREES = {"depth": 2, "pool": 4, "init": "gaussian"}
SUITES = {
    "default": {"6 x 8,000, default settings": Recipe([8000] * 6, at_least=88)},
    "sizes": {f"6 x {width:,}": Recipe([width] * 6) for width in (250, 1000, 2000)}
    | {"32 trees, 2 x 8,000": Recipe([8000] * 2, {"channels": [32], **TREES}, 8000, 0.1, 0, 0.1)},
    "learned": {
        "8,000 gates, learned wiring": Recipe(
            [8000], {"wiring": "learned", "init": "gaussian"}, 6000, 0.05, 0.25, 0.1, 90
        )
    },
    "depths": {
        f"{depth} x 2,000, {kind.upper()}, {init}": Recipe([2000] * depth, {"parametrization": kind, "init": init})
        for depth, kind, init in itertools.product((4, 20), ("iwp", "op"), ("residual", "gaussian"))
    },
    "best": {
        "512 trees, 2 x 64,000": Recipe([64000] * 2, {"channels": [512], "tau": 35, **TREES}, 14000, 0.1, 0.5, 0.1, 90)
    },
}


def train(recipe, x, labels):
    convolutional = "channels" in recipe.options
    encoder = logic.ThermometerEncoder.fit(x, 7, per_feature=not convolutional)
    if convolutional:
        net = logic.ConvLogicNet(x.shape[1:], widths=recipe.widths, num_classes=10, encoder=encoder, **recipe.options)
    else:
        net = logic.LogicNet(x[0].numel(), recipe.widths, 10, encoder=encoder, **recipe.options)
    optimizer = torch.optim.Adam(net.parameters(), recipe.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.steps)
    for step, batch in enumerate(batches(len(x), 128, recipe.steps)):
        pixels = x[batch]
        if recipe.shifted and torch.rand(()) < recipe.shifted:
            down, across = torch.randint(-1, 2, (2,)).tolist()
            pixels = functional.pad(pixels, (across, -across, down, -down))
        net.straight_through = step >= recipe.steps * (1 - recipe.straight_through)
        optimizer.zero_grad()
        functional.cross_entropy(net(pixels), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return net


def run(name, recipe, data):
    start = time.process_time()
    net = train(recipe, data.train_images, data.train_labels)
    seconds, circuit = time.process_time() - start, logic.to_circuit(net)
    net.straight_through = False
    with torch.no_grad():
        predictions = net(data.test_images).argmax(1), circuit.predict(data.test_images)
    soft, hard = (100 * (classes == data.test_labels).double().mean().item() for classes in predictions)
    note = f"{hard:.2f} hardened, {soft:.2f} soft; {circuit.num_gates:,} gates, "
    note += f"{circuit.summary().luts:,} LUTs; trained in {seconds:.0f} s of CPU time"
    report(f"{name}: accuracy", hard, "%", at_least=recipe.at_least, note=note)


def load(folder, validation):
    data = images.load_fashion_mnist(folder)
    x, labels = data.train_images, data.train_labels
    if validation:
        return images.ImageData(x[:-VALIDATION], labels[:-VALIDATION], x[-VALIDATION:], labels[-VALIDATION:])
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["default", "best"])
    parser.add_argument("--validation", action="store_true", help="hold out training images, and leave the test set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", help="a folder with Fashion-MNIST; by default Debian's")
    options = parser.parse_args()
    data = load(options.data, options.validation)
    for suite in options.suites:
        for name, recipe in SUITES[suite].items():
            torch.manual_seed(options.seed)
            run(name, recipe, data)


if __name__ == "__main__":
    main()
