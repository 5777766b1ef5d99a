"""`python -m rulebound`: learn to dispatch a fleet of generators, with and without the projection layer."""

import argparse
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import rulebound as rb
from rulebound.problems import dispatch

SAMPLES, STEPS = 600, 1500
_BATCH, _WIDTH, _LEARNING_RATE, _LEAK, _PENALTY = 32, 128, 5e-3, 0.5, 0.01
_TIMINGS = 10  # The fastest counts, since the first calls wake threads and fill caches.
_TOLERANCE = 0.01  # MW. Adding up thousands of MW in float32 is no more exact than this.

Method = Callable[[Tensor, Tensor], Tensor]


class Data(NamedTuple):
    demand: Tensor  # [samples], MW
    prices: Tensor  # [samples, technologies]
    best: Tensor  # [samples, units], MW


class Score(NamedTuple):
    """On held-out demands."""

    error: float  # Mean absolute, in MW a unit.
    rms_error: float
    cost_gap: float  # Mean share above the optimum.
    obeying: float  # The share of samples that obey every rule.
    seconds: float  # For each sample.


class Network(nn.Module):
    """Demand and fuel prices in, each unit's output in MW out."""

    def __init__(self, fleet: dispatch.Fleet, data: Data) -> None:
        super().__init__()
        inputs = torch.column_stack([data.demand, data.prices])
        self.mean, self.spread = inputs.mean(0), inputs.std(0)
        self.capacity, self.typical = torch.tensor(fleet.power[:, -1], dtype=torch.float32), data.best.mean(0)
        hidden = [nn.Linear(inputs.shape[1], _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()]
        self.body = nn.Sequential(*hidden, nn.Linear(_WIDTH, len(fleet.names)))

    def forward(self, demand: Tensor, prices: Tensor) -> Tensor:
        standardised = (torch.column_stack([demand, prices]) - self.mean) / self.spread
        return self.typical + self.capacity * self.body(standardised)


def make_data(fleet: dispatch.Fleet, count: int, rng: np.random.Generator, *, held_out: bool) -> Data:
    demand, prices = fleet.sample(count, rng, held_out=held_out)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        title = f"HiGHS, {'held-out' if held_out else 'training'} optima"
        best = np.array(list(tqdm(pool.map(fleet.optimal, demand, prices), title, count, leave=False)))
    return Data(*(torch.tensor(values, dtype=torch.float32) for values in (demand, prices, best)))


def train(
    network: Network, data: Data, loss: Callable[[Tensor, Tensor, Tensor], Tensor], steps: int, title: str
) -> None:
    """Minimise `loss(prediction, demand, best)`."""
    first = slice(_BATCH)  # Kernels are compiled before the bar starts, or it would expect each step to take as long.
    loss(network(data.demand[first], data.prices[first]), data.demand[first], data.best[first]).backward()
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps)
    for _ in tqdm(range(steps), title, leave=False):
        batch = torch.randint(len(data.demand), (_BATCH,))
        optimizer.zero_grad()
        loss(network(data.demand[batch], data.prices[batch]), data.demand[batch], data.best[batch]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(fleet: dispatch.Fleet, method: Method, data: Data) -> Score:
    output = method(data.demand, data.prices)
    seconds = min(timeit.repeat(lambda: method(data.demand, data.prices), number=1, repeat=_TIMINGS)) / len(output)
    cost, least = (fleet.total_cost(values.numpy(), data.prices.numpy()) for values in (output, data.best))
    obeying = fleet.model().violation(output, demand=data.demand) <= _TOLERANCE
    errors = output - data.best
    return Score(
        error=float(errors.abs().mean()),
        rms_error=float(errors.square().mean().sqrt()),
        cost_gap=float((cost / least - 1).mean()),
        obeying=float(obeying.double().mean()),
        seconds=seconds,
    )


def compare(fleet: dispatch.Fleet, training: Data, test: Data, steps: int, seed: int) -> dict[str, Score]:
    """Four methods, each with the same network, initial weights, batches and number of steps."""
    model = fleet.model()
    layer = rb.DisjunctiveProjectionLayer(model, leak=_LEAK)
    error = nn.functional.mse_loss
    losses = {
        "plain network": lambda y, demand, best: error(y, best),
        "penalty loss": lambda y, demand, best: (
            error(y, best) + _PENALTY * model.violation(y, demand=demand).square().mean()
        ),
        "trained through the layer": lambda y, demand, best: error(layer(y, demand=demand), best),
    }
    networks = []
    for title, loss in losses.items():
        torch.manual_seed(seed)
        networks.append(Network(fleet, training))
        train(networks[-1], training, loss, steps, title)

    def projected(network: Network) -> Method:
        return lambda demand, prices: layer(network(demand, prices), demand=demand)

    plain, penalised, through = networks
    methods: dict[str, Method] = {
        "plain network": plain,
        "penalty loss": penalised,
        "projected after training": projected(plain),
        "trained through the layer": projected(through),
    }
    return {title: score(fleet, method, test) for title, method in methods.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rulebound", description=__doc__)
    parser.add_argument("--samples", type=int, default=SAMPLES, help="optimal dispatches to learn from")
    parser.add_argument("--steps", type=int, default=STEPS, help="training steps for each method")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.samples < 8 or arguments.steps < 10 or arguments.seed < 0:
        parser.error("it needs at least 8 samples, at least 10 steps, and a seed that is not negative")

    fleet, rng = dispatch.load(), np.random.default_rng(arguments.seed)
    print(f"Learning to dispatch {len(fleet.names)} generators (PGLib-UC rts_gmlc, CC BY 4.0).")
    print("Rules: each unit is off or between its limits, and together they meet the demand.", flush=True)
    training = make_data(fleet, arguments.samples, rng, held_out=False)
    test = make_data(fleet, arguments.samples // 3, rng, held_out=True)
    scores = compare(fleet, training, test, arguments.steps, arguments.seed)
    print(f"\nOn {len(test.demand)} held-out demands:\n")
    print(f"{'':26} {'error, MW':>10} {'rms, MW':>8} {'cost gap':>9} {'obey every rule':>16} {'time a sample':>14}")
    for title, (error, rms, gap, obeying, seconds) in scores.items():
        print(f"{title:26} {error:10.2f} {rms:8.2f} {gap:+9.2%} {obeying:16.1%} {seconds * 1e6:11.1f} us")
    print("\nA cost gap means little where the rules are broken, since that dispatch cannot be run.")


if __name__ == "__main__":
    main()
