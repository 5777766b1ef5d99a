"""The other features of `rulebound.logic`, each beside a baseline, and how time grows with size. One thread."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import ROOT, best_time, report
from logic_baselines import plain_convolution, plain_net, training_pass

from rulebound import logic

RELEASE = "923b8a8"
EXPORT_TIMES = """
import json, torch
from common import best_time
from rulebound import logic
torch.set_num_threads(1)
net = logic.LogicNet(784, [8000] * 4, 10, encoder=logic.ThermometerEncoder(7))
torch.manual_seed(0)
for layer in net.layers:
    layer.wiring.random_(layer.in_features), layer.weight.data.normal_()
circuit = logic.to_circuit(net)
calls = {
    "to_circuit": lambda: logic.to_circuit(net),
    "to_verilog": lambda: circuit.to_verilog("net.v", divisor=255),
    "to_verilog, pipelined": lambda: circuit.to_verilog("net.v", divisor=255, pipeline=2),
}
print(json.dumps({name: best_time(call) for name, call in calls.items()}))
"""
quick_time = functools.partial(best_time, seconds=0.15)


def versus(name, ours, baseline):
    fast, slow = quick_time(ours), quick_time(baseline)
    report(name, slow / fast, "x", note=f"{1e3 * fast:.3g} and {1e3 * slow:.3g} ms")


def versus_in_training(name, model, plain, x):
    torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)
    versus(name, *(training_pass(model, forward, x, lambda y: y.square().sum()) for forward in (model, plain)))


def encoding():
    def plain(x):
        return (x.flatten(1).unsqueeze(-1) > torch.arange(1, 16) / 16).flatten(1).float()

    for batch in (1, 128):
        x = torch.rand(batch, 3, 32, 32)
        ours = functools.partial(logic.thermometer_encode, x, 15)
        versus(f"thermometer_encode, {batch} x 3,072 x 15, vs broadcasting", ours, functools.partial(plain, x))
    levels = np.arange(1, 8) / 8
    for table in (torch.randint(256, (10_000, 784), dtype=torch.uint8).numpy(), torch.randn(100_000, 20).numpy()):
        name = f"ThermometerEncoder.fit, {len(table):,} x {table.shape[1]} {table.dtype}, vs np.quantile"
        versus(name, lambda x=table: logic.ThermometerEncoder.fit(x, 7), lambda x=table: np.quantile(x, levels, axis=0))


def training():
    net = logic.LogicNet(23, [700, 450, 300], 3)
    for x in (torch.rand(1, 23), torch.rand(100, 23), torch.rand(100, 23, dtype=torch.float64), torch.rand(3000, 23)):
        name = f"1,450 gates, batch {len(x):,}, {str(x.dtype)[6:]}, vs plain formula"
        versus_in_training(name, net.to(x.dtype), functools.partial(plain_net, net), x)
    for channels, trees, side, pool, batch in ((7, 64, 28, 2, 32), (32, 100, 9, 1, 50), (3, 16, 32, 2, 1)):
        layer = logic.ConvGateLayer(channels, trees, padding=1, pool=pool)
        x = torch.rand(batch, channels, side, side, requires_grad=True)
        name = f"{trees} trees on {batch} x {channels} x {side} x {side}, pool {pool}, vs unfold"
        versus_in_training(name, layer, functools.partial(plain_convolution, layer), x)


def growth():
    def seconds(width, batch):
        net, x = logic.LogicNet(784, [width] * 4, 10, init="gaussian"), torch.rand(batch, 784)
        circuit, bits = logic.to_circuit(net), torch.rand(40 * batch, 784) > 0.5
        calls = training_pass(net, net, x, torch.sum), lambda: logic.to_circuit(net), lambda: circuit.counts(bits)
        return np.array([quick_time(call) for call in calls])

    base = seconds(8000, 128)
    wider, longer = seconds(80_000, 128) / base, seconds(8000, 1280) / base
    for name, ratio in zip(("training step", "to_circuit", "circuit"), wider, strict=True):
        report(f"Ten times the gates: {name}", ratio, "x time")
    for name, ratio in zip(("training step", "circuit"), longer[::2], strict=True):
        report(f"Ten times the batch: {name}", ratio, "x time")


def against_release(folder):
    """Both versions take turns in fresh processes, on the same gates."""
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        print(f"This is no clone with the release {RELEASE}, so the rows beside it are not measured.")
        return
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    runs = {ROOT: [], folder: []}
    for root in [*runs] * 2:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "src"), str(ROOT / "benchmarks")])}
        output = subprocess.check_output([sys.executable, "-c", EXPORT_TIMES], env=environment, cwd=folder)
        runs[root].append(json.loads(output))
    for name in runs[ROOT][0]:
        now, then = (min(run[name] for run in own) for own in runs.values())
        note = f"{1e3 * now:.3g} and {1e3 * then:.3g} ms"
        report(f"{name}, 4 x 8,000: time over the release's", now / then, "x", at_most=1.05, note=note)


def time_limit():
    x = torch.rand(20_000, 50)
    labels = (x @ torch.randn(50, 10)).argmax(1)
    logic.fit(x, labels, max_luts=200, max_seconds=0.5, progress=False)  # Compiles.
    start = time.perf_counter()
    luts = logic.fit(x, labels, max_luts=20_000, max_seconds=5, progress=False).summary().luts
    report("fit, max_luts=20,000, max_seconds=5", time.perf_counter() - start, "s", note=f"{luts:,} LUTs")


def files(folder):
    net = logic.LogicNet(784, [8000] * 4, 10, init="gaussian", encoder=logic.ThermometerEncoder(7))
    circuit, path, checkpoint = logic.to_circuit(net), folder / "circuit", folder / "checkpoint"
    versus(
        "Circuit.save, 4 x 8,000, vs torch.save",
        lambda: circuit.save(path),
        lambda: torch.save(net.state_dict(), checkpoint),
    )
    versus(
        "Circuit.load, vs loading a checkpoint and to_circuit",
        lambda: logic.Circuit.load(path),
        lambda: (net.load_state_dict(torch.load(checkpoint)), logic.to_circuit(net)),
    )
    report("to_c", 1e3 * quick_time(lambda: circuit.to_c(path)), "ms", note=f"{circuit.num_gates:,} gates")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        encoding()
        training()
        growth()
        time_limit()
        files(Path(scratch))
        against_release(Path(scratch))
