"""Dispatch of a real fleet: each generator is off or between its limits, and together they meet the demand.

The 73 thermal units and the demands are from PGLib-UC's `rts_gmlc` cases (CC BY 4.0); `Fleet.credit` has the details.
"""

import dataclasses
import json
from importlib import resources

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

import rulebound as rb

TECHNOLOGIES = ("CC", "CT", "NUCLEAR", "STEAM")  # Combined cycle, combustion turbine, nuclear, steam.
PRICE_RANGE = (0.7, 1.3)  # Each technology's fuel price, relative to that of the data, is drawn from this range.
_GAP = 1e-4  # Of the optimal cost; HiGHS's default.


@dataclasses.dataclass(frozen=True)
class Fleet:
    """`power[unit]` and `cost[unit]` are the corners of a convex curve of hourly cost, from least to most MW.

    `demand[day, hour]` is in MW, for twelve stretches of 48 hours through a year. Units in `must_run` are never off.
    """

    names: tuple[str, ...]
    technology: np.ndarray
    power: np.ndarray
    cost: np.ndarray
    demand: np.ndarray
    credit: str
    must_run: tuple[str, ...] = ()

    def model(self) -> rb.DisjunctiveModel:
        """The rules, with the parameter `demand`."""
        model = rb.DisjunctiveModel(self.names)
        model.set_bounds(lower=self.power[:, 0] * np.isin(self.names, self.must_run), upper=self.power[:, -1])
        output = model.outputs
        model.add(output.sum() == model.parameter("demand"), name="balance")
        model.add([(unit == 0) | (unit >= low) for unit, low in zip(output, self.power[:, 0], strict=True)], name="on")
        return model

    def sample(self, count: int, rng: np.random.Generator, *, held_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Demands `[count]` and fuel prices `[count, 4]`. Every third stretch of days is held out from training."""
        is_held_out = np.arange(len(self.demand)) % 3 == 2
        demands = rng.choice(self.demand[is_held_out == held_out].ravel(), count)
        return demands, rng.uniform(*PRICE_RANGE, (count, len(TECHNOLOGIES)))

    def total_cost(self, dispatch: np.ndarray, prices: np.ndarray) -> np.ndarray:
        """The cost an hour of `dispatch[..., unit]`. Below a unit's minimum, its cost falls in line to zero."""
        curves = zip(np.moveaxis(dispatch, -1, 0), self.power, self.cost, strict=True)
        costs = np.stack([np.interp(output, [0, *power], [0, *cost]) for output, power, cost in curves], -1)
        return (costs * prices[..., self.technology]).sum(-1)

    def optimal(self, demand: float, prices: np.ndarray) -> np.ndarray:
        """The cheapest dispatch, to within 0.01%, from HiGHS. It mixes the corners of each running unit's curve."""
        units, corners = self.power.shape
        cost = self.cost * prices[self.technology, None]
        mix_when_on = np.hstack([np.kron(np.eye(units), np.ones(corners)), -np.eye(units)])
        total = np.append(self.power, np.zeros(units))
        must_run = np.isin(self.names, self.must_run)
        result = milp(
            np.append(cost, np.zeros(units)),
            integrality=np.arange(len(total)) >= self.power.size,
            bounds=Bounds(np.append(np.zeros(self.power.size), must_run), 1),
            constraints=[LinearConstraint(mix_when_on, 0, 0), LinearConstraint(total, demand, demand)],
            options={"mip_rel_gap": _GAP, "presolve": False},
        )
        if not result.success:
            raise rb.SolverError(f"no dispatch meets a demand of {demand} MW: {result.message}")
        weights, is_on = result.x[: self.power.size].reshape(units, corners), result.x[self.power.size :].round()
        output = (weights * self.power).sum(1).clip(self.power[:, 0], self.power[:, -1]) * is_on
        kind = np.unique(np.column_stack([self.power, cost, must_run]), axis=0, return_inverse=True)[1].ravel()
        output[np.argsort(kind, stable=True)] = output[np.lexsort((-output, kind))]  # Identical units fill in order.
        return output


def load() -> Fleet:
    """The fleet that ships with the library."""
    data = json.loads(resources.files(__package__).joinpath("data/rts_gmlc.json").read_text())
    curves = np.array(list(data["curves"].values()))
    technology = np.array([TECHNOLOGIES.index(name.split("_")[1]) for name in data["curves"]])
    demand = np.array(list(data["demand"].values()))
    return Fleet(
        names=tuple(data["curves"]),
        technology=technology,
        power=curves[..., 0],
        cost=curves[..., 1],
        demand=demand,
        credit=data["credit"],
        must_run=tuple(data["must_run"]),
    )
