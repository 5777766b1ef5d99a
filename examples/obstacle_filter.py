"""Train a robot's controller through a safety filter, and then drive with both from a C program.

The robot moves in a plane, towards a goal behind two diamond-shaped obstacles whose places vary. The filter
changes the network's velocity as little as it must, so that no step ends inside an obstacle. Being outside one is a
choice of four sides, so the filter is not convex. `obstacle_filter.c` runs it with no Python; this needs a C compiler.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rulebound as rb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--folder", type=Path, default=Path("output/obstacle_filter"))

SECONDS, HORIZON, RADIUS, HIDDEN = 0.2, 25, 0.5, 32  # The goal is the origin.
SIDES = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])

rules = rb.DisjunctiveModel(["east", "north"])
rules.set_bounds(-1, 1)
arrival = rules.parameter("position", 2) + SECONDS * rules.outputs
for centre in rules.parameter("obstacles", (2, 2)):
    rules.add(rb.any_of(SIDES @ (arrival - centre) >= RADIUS))


def draw(count):
    """Starts, and the obstacles' centres."""
    spread = 2 * torch.rand(count, 3, 2, dtype=torch.float64) - 1
    places = torch.tensor([[-3.5, 0], [-2.3, 0], [-1.1, 0]]) + torch.tensor([0.15, 0.6]) * spread
    return places[:, 0], places[:, 1:]


def drive(controller, position, obstacles):
    """The positions `[count, HORIZON, 2]`."""
    path = []
    for _ in range(HORIZON):
        seen = torch.cat([position, (obstacles - position[:, None]).flatten(1)], dim=1)
        position = position + SECONDS * controller(seen, position=position, obstacles=obstacles)
        path.append(position)
    return torch.stack(path, dim=1)


def drive_in_c(controller, position, obstacles, folder):
    """As `drive`."""
    folder.mkdir(parents=True, exist_ok=True)
    controller.layer.to_object(folder / "guard.o")
    lines = [f"#define {name} {globals()[name]}" for name in ("SECONDS", "HORIZON", "HIDDEN")]
    for name, weights in zip(("W1", "B1", "W2", "B2"), controller.parameters(), strict=True):
        lines.append(f"static const double {name}[] = {{{', '.join(map(repr, weights.flatten().tolist()))}}};")
    (folder / "network.h").write_text("\n".join(lines) + "\n")
    source, program = Path(__file__).with_suffix(".c"), folder.resolve() / "robot"
    subprocess.run(["cc", "-O2", f"-I{folder}", source, folder / "guard.o", "-lm", "-o", program], check=True)
    scenes = " ".join(map(repr, torch.cat([position, obstacles.flatten(1)], dim=1).flatten().tolist()))
    printed = subprocess.run([program], input=scenes, capture_output=True, text=True, check=True).stdout
    return torch.tensor(list(map(float, printed.split())), dtype=torch.float64).reshape(len(position), HORIZON, 2)


if __name__ == "__main__":
    arguments = parser.parse_args()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 2)).double()
    controller, test = rb.constrained_model(network, rules), draw(200)
    optimizer = torch.optim.Adam(controller.parameters(), 0.01)
    print(f"Distance from the goal at the end, untrained: {drive(controller, *test)[:, -1].norm(dim=1).mean():.3f}")
    for _ in range(arguments.steps):
        optimizer.zero_grad()
        drive(controller, *draw(64)).norm(dim=2).mean().backward()
        nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
        optimizer.step()

    paths = drive_in_c(controller, *test, arguments.folder)
    clearance = (paths[:, :, None] - test[1][:, None]).abs().sum(dim=3).min() - RADIUS
    print(f"Distance from the goal at the end, trained and run from C: {paths[:, -1].norm(dim=1).mean():.3f}")
    print(f"Least clearance from an obstacle: {clearance:.1e}")
    print(f"Largest difference from the paths in Python: {(paths - drive(controller, *test)).abs().max():.1e}")
