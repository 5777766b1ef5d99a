"""Learn to dispatch an AC grid, with every output obeying the power-flow equations.

The network sees the loads, and proposes the generators' active power and the buses' voltages. The layer moves them to
a nearby point that the grid allows. Training needs no solved cases: the loss is the cost of that point.

python examples/ac_proxy.py [pglib_opf_case118_ieee.m]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from grid_files import read_case
from scipy import sparse

import rulebound as rb


def grid_model(base, bus, gen, branch):
    """In per-unit values. The outputs are the active power of each generator, and then the voltage at each bus."""

    def incidence(numbers):
        places = np.argsort(bus[:, 0])[np.sort(bus[:, 0]).searchsorted(numbers)]
        return sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))), (len(bus), len(places)))

    lower, upper = np.append(gen[:, 9] / base, bus[:, 12]), np.append(gen[:, 8] / base, bus[:, 11])
    model = rb.DisjunctiveModel(len(lower), scale=np.where(upper > lower, upper - lower, 1.0))
    model.set_bounds(lower, upper)
    active, voltage = model.outputs[: len(gen)], model.outputs[len(gen) :]
    reactive = model.variable("reactive", len(gen), lower=gen[:, 4] / base, upper=gen[:, 3] / base)
    swing = np.where(bus[:, 1] == 3, 0.0, np.inf)
    angle = model.variable("angle", len(bus), lower=-swing, upper=swing, start=0.0)
    load = model.parameter("load", (2, len(bus)))

    at, start, end = incidence(gen[:, 0]), incidence(branch[:, 0]), incidence(branch[:, 1])
    admittance, ratio = 1 / (branch[:, 2] + 1j * branch[:, 3]), np.where(branch[:, 8] == 0, 1.0, branch[:, 8])
    g, b, charging = admittance.real, admittance.imag, branch[:, 4] / 2
    difference = angle @ (start - end)
    model.add((difference >= np.radians(branch[:, 11])) & (difference <= np.radians(branch[:, 12])), name="angles")
    near, far, shifted = (voltage @ start) / ratio, voltage @ end, difference - np.radians(branch[:, 9])
    cosine, sine = near * far * rb.cos(shifted), near * far * rb.sin(shifted)

    spare_active = at @ active - load[0] - bus[:, 4] / base * voltage**2
    spare_reactive = at @ reactive - load[1] + bus[:, 5] / base * voltage**2
    for name, buses, own, sign in (("start", start, near, 1), ("end", end, far, -1)):
        p = g * (own**2 - cosine) - sign * b * sine
        q = b * cosine - (b + charging) * own**2 - sign * g * sine
        model.add(p**2 + q**2 <= np.where(branch[:, 5] > 0, branch[:, 5] / base, np.inf) ** 2, name=f"rating at {name}")
        spare_active, spare_reactive = spare_active - buses @ p, spare_reactive - buses @ q
    model.add(spare_active == 0, name="active balance")
    model.add(spare_reactive == 0, name="reactive balance")
    return model


def main(case, steps=300):
    torch.manual_seed(0)
    base, bus, gen, prices, branch = read_case(case)
    model, usual = grid_model(base, bus, gen, branch), torch.tensor(bus[:, 2:4].T / base)
    layer = rb.DisjunctiveProjectionLayer(model, on_failure="nan", leak=0.1)

    def cost(y, as_array=np.asarray):
        power = base * y[..., : len(gen)]
        return power**2 @ as_array(prices[:, 0]) + power @ as_array(prices[:, 1]) + prices[:, 2].sum()

    model.minimize(cost(model.outputs))  # The layer has kept the model as it was.
    optimum = rb.solve(model, load=usual).objective.item()
    print(f"Optimal cost at the usual load: {optimum:.1f}")

    network = torch.nn.Sequential(torch.nn.Linear(len(bus), 64), torch.nn.ReLU(), torch.nn.Linear(64, len(model.lower)))
    middle, reach = torch.tensor((model.lower + model.upper) / 2), torch.tensor(model.upper - model.lower)

    def dispatch(swings):
        load = usual * (0.9 + 0.1 * swings[:, None].double())
        return layer.project(middle + reach * network(swings).double(), load=load), load

    def report(when):
        with torch.no_grad():
            result, load = dispatch(test)
        found = result.status == rb.Status.LOCAL
        gaps = cost(result.y, torch.tensor) / rb.solve(model, load=load).objective - 1
        values = {name: result.value(name)[found] for name in model.variables}
        print(f"{when}, share of loads with a point: {found.double().mean():.2f}")
        print(f"{when}, mean cost gap in percent: {100 * gaps[found].mean():.3f}")
        print(f"{when}, worst breach: {model.violation(result.y[found], load=load[found], **values).max():.1e}")

    test, optimizer = 2 * torch.rand(32, len(bus)) - 1, torch.optim.Adam(network.parameters(), 3e-3)
    report("Untrained")
    for _ in range(steps):
        y = dispatch(2 * torch.rand(16, len(bus)) - 1)[0].y
        optimizer.zero_grad()
        (cost(y[y[:, 0].isfinite()], torch.tensor).mean() / optimum).backward()
        optimizer.step()
    report("Trained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", default=Path(__file__).with_name("data") / "case14.m", help="a PGLib case")
    parser.add_argument("--steps", type=int, default=300)
    main(**vars(parser.parse_args()))
