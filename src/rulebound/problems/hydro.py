"""Hydrothermal dispatch: when to use stored water, and when to burn fuel instead.

`load` reads a case in the layout of DecisionRules.jl's examples, and `cascade` is a small one that needs no files.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from rulebound import ModelError
from rulebound import multistage as ms
from rulebound.problems._tables import read_table

NETWORKS = {"dc": "DCPPowerModel", "soc": "SOCWRConicPowerModel", "ac": "ACPPowerModel"}
_SMOOTHING = 1 / 16  # Of foresight's releases, which jump between equally cheap extremes, as a share of the horizon.
_EVENNESS = 0.01  # The price of a full release's square, as a share of that water's worth: about a grid's losses.


def load(folder: str | os.PathLike, network: str = "dc", stages: int = 96, **options: Any) -> ms.Problem:
    """The case in `folder`, under the "dc", "soc" or "ac" model of the grid. `options` go to `ms.Problem`.

    The folder holds `hydro.json`, `inflows.csv`, a MathOptFormat file for each model, and perhaps
    `scenarioprobability.csv`. Stage `t` takes row `t mod rows` of each table.
    """
    if isinstance(stages, bool) or not isinstance(stages, int | np.integer) or not 0 < stages <= ms.MAX_STAGES:
        raise ModelError(f"stages must be a whole number from 1 to {ms.MAX_STAGES:,}, but is {stages!r}")
    volumes, file = _initial_volumes(folder), _find(folder, "inflows.csv")
    inflows = read_table(file)
    if inflows.shape[1] % len(volumes):
        raise ModelError(
            f"{file} has {inflows.shape[1]} columns, which is not the same number of scenarios for each of "
            f"{len(volumes)} reservoirs; look for a column of dates or row numbers"
        )
    outcomes = inflows.reshape(len(inflows), len(volumes), -1).transpose(0, 2, 1)
    chances = np.full((1, outcomes.shape[1]), 1 / outcomes.shape[1])
    if _files(folder).get("scenarioprobability.csv"):
        file = _find(folder, "scenarioprobability.csv")
        chances = read_table(file)
    try:
        sampler = ms.JointSampler(*([table[t % len(table)] for t in range(stages)] for table in (outcomes, chances)))
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from None
    return ms.Problem([load_stage(folder, network)] * stages, volumes, sampler, **options)


def load_stage(folder: str | os.PathLike, network: str = "dc") -> ms.Stage:
    """One stage of the case in `folder`, to add constraints to."""
    if network not in NETWORKS:
        raise ModelError(f"network must be one of {', '.join(NETWORKS)}, but is {network!r}")
    numbers = range(1, len(_initial_volumes(folder)) + 1)
    return ms.Stage.from_mathoptformat(
        _find(folder, f"{NETWORKS[network]}.mof.json"),
        states={f"reservoir[{i}]_in": f"reservoir[{i}]_out" for i in numbers},
        uncertainties=[f"inflow[{i}]" for i in numbers],
    )


def cascade(stages: int = 24, **options: Any) -> ms.Problem:
    """Three reservoirs down one river, month by month, with a wet and a dry season. `options` go to `ms.Problem`."""
    stage = ms.Stage()
    from_above, power = 0.0, 0.0
    for i, (capacity, turbine, efficiency) in enumerate([(200, 40, 1.2), (60, 55, 0.8), (25, 70, 0.5)], 1):
        volume, inflow = stage.state(f"reservoir[{i}]_out", lower=0, upper=capacity), stage.uncertainty(f"inflow[{i}]")
        outflow, spill = stage.variable(f"outflow[{i}]", lower=0, upper=turbine), stage.variable(f"spill[{i}]", lower=0)
        stage.add(volume.outgoing == volume.incoming + inflow + from_above - outflow - spill, f"hydro_balance[{i}]")
        from_above, power = outflow + spill, power + efficiency * outflow
    thermal, deficit = stage.variable("thermal", 3, lower=0, upper=[20, 20, 25]), stage.variable("deficit", lower=0)
    stage.add(power + thermal.sum() + deficit == 100, name="demand")
    stage.minimize(thermal @ [20, 50, 120] + 500 * deficit)
    season = 1 + 0.8 * np.cos(2 * np.pi * np.arange(stages) / 12)
    outcomes = np.einsum("t,k,i->tki", season, [0.3, 0.7, 1.0, 1.3, 1.7], [22.0, 8.0, 5.0])
    return ms.Problem([stage] * stages, [80, 30, 10], ms.JointSampler(list(outcomes)), **options)


class HydroPolicy(ms.TargetPolicy):
    """A `TargetPolicy` that knows the water balance: it decides releases, and spills only from a full reservoir."""

    volume_per_inflow: Tensor
    max_release: Tensor
    passed_on: Tensor
    worth: Tensor

    def __init__(self, problem: ms.Problem, **options: Any) -> None:
        super().__init__(problem, **options)
        form, numbers = problem.forms[0], range(1, problem.state_size + 1)
        try:
            rows = [form.rows[form.constraints[f"hydro_balance[{i}]"].item()] for i in numbers]
            balances = [{getattr(atom, "name", ""): v for atom, v in row.term.coefficients.items()} for row in rows]
            flows = np.array([[balance.get(f"outflow[{k}]", 0.0) for k in numbers] for balance in balances])
            inflows = np.array([-balances[i - 1][f"inflow[{i}]"] for i in numbers])
            turbines = form.upper[[form.variables[f"outflow[{i}]"].item() for i in numbers]]
        except KeyError as error:
            raise ModelError(f"this is not a problem from hydro.load or hydro.cascade: it lacks {error}") from None
        self.register_buffer("volume_per_inflow", torch.tensor(inflows))
        self.register_buffer("max_release", torch.tensor(np.diag(flows) * turbines))
        self.register_buffer("passed_on", torch.tensor((np.eye(len(flows)) - flows / np.diag(flows)).T).contiguous())
        self._depth = sum(bool(np.linalg.matrix_power(self.passed_on.numpy(), k).any()) for k in numbers)
        if len(solved := problem.calibration.scenarios):  # The drift was measured with these inflows in it.
            drift = (problem.calibration.drift - inflows * solved.mean(0))[: self.horizon]
            self.drift = torch.tensor(gaussian_filter1d(drift, _SMOOTHING * problem.horizon, axis=0))
        self.register_buffer("worth", torch.tensor(problem.calibration.worth))

    def forward(self, inputs: Tensor, stage: int = 0, memory: Any = None) -> tuple[Tensor, Any]:
        proposals, memory = super().forward(inputs, stage, memory)
        return torch.addcmul(proposals, inputs[..., : len(self.step)], self.volume_per_inflow).to(inputs.dtype), memory

    def restrict(self, proposals: Tensor, inputs: Tensor, stage: int) -> Tensor:
        inflow, volume = inputs.chunk(2, -1)
        water = torch.addcmul(volume, inflow, self.volume_per_inflow)
        wanted = super().restrict(proposals, inputs, stage)

        def release(surplus: Tensor) -> Tensor:
            return surplus.relu().clamp(max=self.max_release)

        return _left_over(water, wanted, release, self.passed_on, self._depth).clamp(max=self.upper[stage])

    def numpy_rule(self) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
        buffers = self.volume_per_inflow, self.max_release, self.passed_on, self.lower, self.upper
        per_inflow, limit, passed_on, lower, upper = (buffer.numpy() for buffer in buffers)
        depth = self._depth

        def release(surplus: np.ndarray) -> np.ndarray:
            return np.minimum(np.maximum(surplus, 0.0), limit)

        def rule(
            proposals: np.ndarray, inflow: np.ndarray, volume: np.ndarray, stage: int
        ) -> tuple[np.ndarray, np.ndarray]:
            gain, full = inflow * per_inflow, upper[stage]
            proposals = proposals + gain
            wanted = np.minimum(np.maximum(proposals, lower[stage]), full)
            return proposals, np.minimum(_left_over(volume + gain, wanted, release, passed_on, depth), full)

        return rule

    def preference(self, scenarios: Tensor, states: Tensor) -> Tensor:
        """Even releases. A lossless grid is indifferent, but a real one loses power with the square of its flow."""
        passed_on, limit = self.passed_on.to(states), self.max_release.to(states)
        drawn = scenarios * self.volume_per_inflow.to(states) - states.diff(dim=1)
        released = (drawn @ torch.linalg.inv(torch.eye(len(limit)) - passed_on)).clamp(max=limit)
        return released.square().sum(1) @ (_EVENNESS * self.worth.to(states) / limit).nan_to_num(posinf=0.0)


def _left_over(own: Any, wanted: Any, release: Callable[[Any], Any], passed_on: Any, depth: int) -> Any:
    """The volumes after each reservoir has released what it has beyond `wanted`. For tensors and arrays alike."""
    water = own
    for _ in range(depth):  # Each pass settles one more reservoir down the river.
        water = own + release(water - wanted) @ passed_on
    return water - release(water - wanted)


def make_policy(problem: ms.Problem, **options: Any) -> HydroPolicy:
    """An untrained policy for a problem from `load` or `cascade`. `options` are those of `ms.TargetPolicy`."""
    return HydroPolicy(problem, **options)


def _files(folder: str | os.PathLike) -> dict[str, Path]:
    if not Path(folder).is_dir():
        raise ModelError(f"{folder} is not a folder; a hydro case is one with hydro.json and inflows.csv in it")
    return {file.name.lower(): file for file in Path(folder).iterdir()}


def _find(folder: str | os.PathLike, name: str) -> Path:
    """The folder's file of that name, in any letter case."""
    if (file := _files(folder).get(name.lower())) is None:
        raise ModelError(f"{folder} has no {name}, which a hydro case needs")
    return file


def _initial_volumes(folder: str | os.PathLike) -> np.ndarray:
    file = _find(folder, "hydro.json")
    try:
        volumes = np.array([float(item["initial_volume"]) for item in json.loads(file.read_bytes())["Hydrogenerators"]])
    except (KeyError, TypeError, ValueError, RecursionError, OverflowError) as error:
        raise ModelError(
            f'{file} must be JSON that lists "Hydrogenerators", each with an "initial_volume": {error!r}'
        ) from None
    if not len(volumes) or not np.isfinite(volumes).all():
        raise ModelError(f"{file} must list at least one reservoir, and a finite initial_volume for each")
    return np.where(np.abs(volumes) < np.finfo(float).tiny, 0.0, volumes)  # Some cases hold uninitialised denormals.
