"""Goddard's rocket (COPS 3) in a gusty wind: climb as high as the fuel allows, against drag that falls with height.

The best thrust is full at first, then follows a singular arc, and ends at zero. All quantities are scaled to 1 at the
launch: `h` is the distance from the planet's centre, `v` the speed, and `m` the mass.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import rulebound as rb
from rulebound import ModelError
from rulebound import multistage as ms

STAGES = 999
STEP = 2e-4
MAX_THRUST = 3.5
EMPTY_MASS = 0.6
FUEL_PER_THRUST = 2.0
BEST_HEIGHT = 1.012786  # With no wind.


def load(**options: Any) -> ms.Problem:
    """999 Euler steps, whose total cost is minus the final height. `options` go to `ms.Problem`.

    The states are "height", "velocity" and "mass", the uncertainty is "wind", and the decision is "thrust". Only the
    mass has a target: it settles the thrust, and the thrust settles the rest.
    """
    return ms.Problem([_stage(last=False)] * (STAGES - 1) + [_stage(last=True)], [1, 0, 1], sample_wind, **options)


def sample_wind(count: int, generator: np.random.Generator) -> np.ndarray:
    return generator.standard_normal((count, STAGES, 1))


def _stage(*, last: bool) -> ms.Stage:
    stage = ms.Stage()
    height, velocity = stage.state("height", target=False), stage.state("velocity", target=False)
    mass, wind = stage.state("mass", lower=EMPTY_MASS), stage.uncertainty("wind")
    thrust = stage.variable("thrust", lower=0, upper=MAX_THRUST)
    h, v, m = height.incoming, velocity.incoming, mass.incoming
    drag = 310 * v**2 * rb.exp(-500 * (h - 1))
    stage.add(height.outgoing == h + STEP * v, name="climb")
    stage.add(velocity.outgoing == v + STEP * ((thrust - drag) / m - 1 / h**2 - wind), name="acceleration")
    stage.add(mass.outgoing == m - STEP * FUEL_PER_THRUST * thrust, name="burn")
    if last:
        stage.maximize(height.outgoing)
    return stage


class RocketPolicy(ms.TargetPolicy):
    """A `TargetPolicy` that aims only at masses that the engine can reach."""

    def __init__(self, problem: ms.Problem, **options: Any) -> None:
        if problem.state_names != ["height", "velocity", "mass"]:
            raise ModelError(f"this is not a problem from rocket.load, but {problem}")
        super().__init__(problem, **options)

    def restrict(self, proposals: Tensor, inputs: Tensor, stage: int) -> Tensor:
        mass = inputs[..., -1:]
        reachable = proposals[..., -1:].clamp(mass - STEP * FUEL_PER_THRUST * MAX_THRUST, mass).clamp(min=EMPTY_MASS)
        return torch.cat([proposals[..., :-1], reachable], -1)


def make_policy(problem: ms.Problem, **options: Any) -> RocketPolicy:
    """An untrained policy, which burns fuel as perfect foresight does. `options` are those of `ms.TargetPolicy`."""
    return RocketPolicy(problem, **options)
