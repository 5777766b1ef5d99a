"""Inference speed of a trained circuit beside our rewrite of difflogic's unrolled C, a statement a gate. Needs gcc."""

import argparse
import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from common import best_time, report
from logic_baselines import StatementPerGate, batches
from torch.nn import functional

from rulebound import logic
from rulebound.problems import images

SAMPLES = 9984  # Of the test set: the baseline takes multiples of 64.
WIDE_SAMPLES, WIDE_THRESHOLDS = 51_200, [32, 96, 160]  # 120 MB of booleans, which no cache holds.


def train(net, x, labels, steps):
    optimizer = torch.optim.Adam(net.parameters(), 0.05, fused=True)
    for batch in batches(len(x), 128, steps):
        optimizer.zero_grad()
        functional.cross_entropy(net(x[batch]), labels[batch]).backward()
        optimizer.step()
    return net


def rate(run, x):
    """Million samples a second."""
    return len(run(x)) / best_time(lambda: run(x)) / 1e6


def exported_c(circuit, *flags):
    """The exported file's `counts`, and the seconds that gcc took."""
    with tempfile.TemporaryDirectory() as folder:
        circuit.to_c(Path(folder, "net.c"))
        start = time.perf_counter()
        subprocess.run(["gcc", *flags, "-shared", "-fPIC", "net.c", "-o", "net.so"], cwd=folder, check=True)
        seconds, library = time.perf_counter() - start, ctypes.CDLL(str(Path(folder, "net.so")))
    workspace = np.empty(library.net_workspace_bytes() // 8 + 1, np.uint64)

    def counts(x):
        out = np.empty((len(x), circuit.num_classes), np.int32)
        assert library.net_counts(x.ctypes, ctypes.c_size_t(len(x)), out.ctypes, workspace.ctypes) == 0
        return out

    return counts, seconds


def compare(net, baseline, bits):
    circuit, packed = logic.to_circuit(net), logic.pack_bits(bits)
    words, expected = np.ascontiguousarray(packed.data.view(np.uint64).T), baseline.from_booleans(bits)
    for counts in (baseline.from_packed(words), circuit.counts(bits), circuit.counts(packed)):
        np.testing.assert_array_equal(counts, expected)
    seconds = best_time(lambda: logic.to_circuit(net))
    report("4 x 8,000: to_circuit", seconds, "s", at_most=1, note=f"{circuit.num_gates:,} gates are left")
    theirs, ours = rate(baseline.from_booleans, bits), rate(circuit.counts, bits)
    report(
        "  from booleans, vs a C statement a gate",
        ours / theirs,
        "x",
        at_least=7,
        note=f"{ours:.3g} and {theirs:.3g} M/s",
    )
    slow, fast = rate(baseline.from_packed, words), rate(circuit.counts, packed)
    report("  packed, vs a C statement a gate", fast / slow, "x", at_least=10, note=f"{fast:.3g} and {slow:.3g} M/s")
    one, block = best_time(lambda: circuit.counts(bits[:1])), best_time(lambda: baseline.from_booleans(bits[:64]))
    report("  batch 1", 1e6 * one, "us", note=f"the baseline's least batch takes {1e6 * block:.0f} us")
    torch.set_num_threads(2)
    report("  from booleans, two threads", rate(circuit.counts, bits), "M samples/s")
    torch.set_num_threads(1)
    for flags in (["-O2"], ["-O3", "-march=native"]):
        counts, seconds = exported_c(circuit, *flags)
        np.testing.assert_array_equal(counts(bits), expected)
        ours = rate(counts, bits)
        report(
            f"  exported C, {' '.join(flags)}, vs the same",
            ours / theirs,
            "x",
            note=f"{ours:.3g} M/s; built in {seconds:.2g} s",
        )


def compare_wide(net, baseline, bits):
    circuit = logic.to_circuit(net)
    np.testing.assert_array_equal(circuit.counts(bits), baseline.from_booleans(bits))
    theirs, ours = rate(baseline.from_booleans, bits), rate(circuit.counts, bits)
    name = f"4 x 8,000, {len(bits):,} x {bits.shape[1]:,} booleans, vs the same"
    report(name, ours / theirs, "x", at_least=7, note=f"{ours:.3g} and {theirs:.3g} M/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST; by default Debian's")
    data = images.load_fashion_mnist(parser.parse_args().data)
    torch.manual_seed(0)
    train_bits, pixels = data.train_images.flatten(1) > 64, data.test_images[:SAMPLES].flatten(1).numpy()
    encoder = logic.ThermometerEncoder.fit(data.train_images, 7)
    net = train(logic.LogicNet(784, [8000] * 4, 10), train_bits, data.train_labels, 2000)
    encoded = train(logic.LogicNet(784, [8000] * 4, 10, encoder=encoder), data.train_images, data.train_labels, 2000)
    large = train(logic.LogicNet(784, [64000] * 6, 10), train_bits, data.train_labels, 500)
    wide_bits = (data.train_images[:WIDE_SAMPLES].unsqueeze(-1) > torch.tensor(WIDE_THRESHOLDS)).flatten(1)
    wide = train(logic.LogicNet(wide_bits.shape[1], [8000] * 4, 10), wide_bits, data.train_labels, 2000)
    print("Compiling the baselines, which takes about a minute.", flush=True)
    with ThreadPoolExecutor() as compilers:
        baseline, wide_baseline = compilers.map(StatementPerGate, [net, wide])
    torch.set_num_threads(1)
    compare(net, baseline, pixels > 64)
    compare_wide(wide, wide_baseline, wide_bits.numpy())
    measure_others(encoded, large, pixels)


def measure_others(encoded, large, pixels):
    bits, circuit = pixels > 64, logic.to_circuit(encoded)
    for x in (pixels, pixels.astype(np.float32)):
        report(f"4 x 8,000, seven thresholds: raw {x.dtype}", rate(circuit.counts, x), "M samples/s")
    circuit, seconds = logic.to_circuit(large), best_time(lambda: logic.to_circuit(large))
    report("6 x 64,000: to_circuit", seconds, "s", at_most=1, note=f"{circuit.num_gates:,} gates are left")
    report("  from booleans", rate(circuit.counts, bits), "M samples/s")
    report("  packed", rate(circuit.counts, logic.pack_bits(bits)), "M samples/s")


if __name__ == "__main__":
    main()
