"""Training speed of gate networks beside the plain formula and `torch.compile`: forward, loss and backward."""

import argparse
import functools
import subprocess
import sys

import torch
from common import best_time, report
from logic_baselines import gate_major_net, omega, plain_gate, plain_net, plain_table_net, training_pass
from torch import nn
from torch.nn import functional

from rulebound import logic

PEAK_MEMORY = """
import sys, torch
from rulebound import logic
def peak():  # `getrusage` would report the parent's.
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024
torch.set_num_threads(1)
net, x = logic.LogicNet(784, [8000] * 4, 10), torch.rand(int(sys.argv[1]), 784)
net(x[:16]).sum().backward()
before = peak()
net(x).sum().backward()
print(peak() - before)
"""


def compare(widths, batch, parametrization="iwp", device="cpu", targets=None):
    """Time each way to train one network, and return our time for a gate. `targets` are the least speed-ups."""
    targets, name = targets or {}, f"{parametrization.upper()} {len(widths)} x {widths[0]:,}, batch {batch}, {device}"
    torch.manual_seed(0)
    torch.compiler.reset()
    net = logic.LogicNet(784, widths, 10, parametrization).to(device)
    x, labels = torch.rand(batch, 784, device=device).round(), torch.randint(10, (batch,), device=device)
    forwards = {
        "eager": functools.partial(plain_net, net),
        "compiled": functools.partial(torch.compile(gate_major_net), net),
        "sequential": nn.Sequential(*net.steps()),
        "fused": net,
    }
    passes = {}
    for key, forward in forwards.items():
        torch.testing.assert_close(forward(x), net(x), rtol=1e-4, atol=1e-4)
        passes[key] = training_pass(net, forward, x, lambda scores: functional.cross_entropy(scores, labels))
    seconds = {key: best_time(run) for key, run in passes.items()}
    each = {key: f"{1e9 * value / batch / sum(widths):.3g} ns a gate and sample" for key, value in seconds.items()}
    report(f"{name}: step", 1e3 * seconds["fused"], "ms", note=each["fused"])
    for label, slow, fast in [
        ("plain formula", "eager", "fused"),
        ("torch.compile", "compiled", "fused"),
        ("nn.Sequential vs torch.compile", "compiled", "sequential"),
    ]:
        note = each["sequential" if fast == "sequential" else slow]
        report(
            f"  {label if 'vs' in label else f'vs {label}'}",
            seconds[slow] / seconds[fast],
            "x",
            at_least=targets.get(label),
            note=note,
        )
    if device == "cpu" and batch >= 32:
        torch.set_num_threads(2)
        report(
            "  two threads vs one", seconds["fused"] / best_time(passes["fused"]), "x", at_least=targets.get("threads")
        )
        torch.set_num_threads(1)
    return seconds["fused"] / sum(widths)


def compare_tables(widths, batch):
    """Six-input gates on bits, which the first layer looks up, and on real values, which every layer interpolates."""
    torch.manual_seed(0)
    net, labels = logic.LogicNet(784, widths, 10, inputs=6), torch.randint(10, (batch,))
    for kind, x in {"bits": torch.rand(batch, 784).round(), "real values": torch.rand(batch, 784)}.items():
        forwards = net, functools.partial(plain_table_net, net)
        torch.testing.assert_close(forwards[1](x), net(x), rtol=1e-4, atol=1e-4)
        loss = functools.partial(functional.cross_entropy, target=labels)
        ours, plain = (best_time(training_pass(net, forward, x, loss)) for forward in forwards)
        name = f"six inputs, {len(widths)} x {widths[0]:,}, batch {batch}, {kind}"
        report(f"{name}: vs plain formula", plain / ours, "x", at_least=25, note=f"{1e3 * ours:.3g} ms a step")


def compare_small(layer):
    """The size of `parametrizations.py`, where all the time is overhead."""
    x = torch.rand(1, 256).round()
    forwards = layer, lambda x: plain_gate(omega(layer.weight), x[:, 0::2], x[:, 1::2])
    ours, plain = (best_time(training_pass(layer, forward, x, torch.sum)) for forward in forwards)
    name, note = f"{layer.parametrization.upper()} 128 gates, batch 1", f"{1e6 * ours:.0f} and {1e6 * plain:.0f} us"
    report(f"{name}: vs plain formula", plain / ours, "x", at_least=2, note=note)


def compare_memory():
    small, large = (
        float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, size])) for size in ("128", "16384")
    )
    note = "each copy of the scores takes 0.6 MB; stored activations would take 2,000 MB"
    report("IWP 4 x 8,000: peak memory, batch 16,384 less batch 128", large - small, "MB", at_most=5, note=note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out batch 16, OP and 6 x 64,000")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    targets = {"plain formula": 25, "torch.compile": 3, "nn.Sequential vs torch.compile": 1, "threads": 1.6}
    in_cache = compare([8000] * 4, 128, targets=targets)
    compare_tables([2000], 128)
    compare_tables([2000] * 3, 128)
    compare_small(logic.InputWiseGateLayer(128))
    compare_small(logic.OriginalParametrizationLayer(128))
    if not quick:
        compare([8000] * 4, 128, "op")
        compare([8000] * 4, 16)
        report("A gate's time at 6 x 64,000 over that at 4 x 8,000", compare([64000] * 6, 128) / in_cache, "x")
        compare([64000] * 6, 16)
    if sys.platform == "linux":
        compare_memory()
    if torch.cuda.is_available():
        compare([64000] * 6, 128, device="cuda", targets={"plain formula": 5, "torch.compile": 2})
    else:
        print("There is no GPU, so its targets (5x the plain formula, 2x torch.compile) are not measured.")


if __name__ == "__main__":
    main()
