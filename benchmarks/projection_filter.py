"""A safety filter `A @ y <= b`, with A and b for each sample, through each interface, beside `daqp.solve`.

All run on one thread, over the same samples, in turns. It needs a C compiler.
"""

import collections
import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import daqp
import numpy as np
import torch
from common import report

import rulebound as rb

SIZES = [(2, 5), (6, 24), (12, 40), (30, 100), (100, 300)]
ROUNDS = 9
LOOP = """
#include "guard.h"
static _Alignas(64) unsigned char workspace[GUARD_WORKSPACE_BYTES];
void start(void) { guard_init(workspace); }
void run(long count, const double *x, const double *given, double *y) {
    for (long b = 0; b < count; b++)
        guard_project(x + b * GUARD_OUTPUTS, given + b * GUARD_PARAMETERS, y + b * GUARD_OUTPUTS, workspace);
}
"""


def linked(layer, folder):
    """A function that runs the layer's object file in a C loop."""
    folder.mkdir()
    layer.to_object(folder / "guard.o")
    (folder / "loop.c").write_text(LOOP)
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "loop.c", "guard.o", "-lm", "-o", "loop.so"], cwd=folder, check=True
    )
    library = ctypes.CDLL(str(folder / "loop.so"))
    library.start()

    def run(x, given):
        y = np.empty_like(x)
        library.run(ctypes.c_long(len(x)), *(ctypes.c_void_p(array.ctypes.data) for array in (x, given, y)))
        return y

    return run


def measure(model, layer, in_c, rows, reach):
    """Microseconds a sample for each way, or for the layer what it adds; and the mean number of active rows."""
    size, rng = model.num_outputs, np.random.default_rng(0)
    count = 256 if size < 50 else 32
    x = reach * rng.normal(size=(count, size))
    a, b = rng.normal(size=(count, rows, size)), rng.uniform(0.1, 1, (count, rows))
    flat = np.hstack([a.reshape(count, -1), b])
    eye, no_lower, sense = np.eye(size), np.full(rows, -1e30), np.zeros(rows, np.int32)
    arrays = list(zip(x, -x, a, b, strict=True))
    tensors = [[torch.tensor(array[None]) for array in (y, matrix, side)] for y, _, matrix, side in arrays]
    learning = [(y.clone().requires_grad_(), matrix, side) for y, matrix, side in tensors]
    ways = {
        "daqp": lambda: (daqp.solve(eye, f, matrix, side, no_lower, sense)[0] for _, f, matrix, side in arrays),
        "batch": lambda: rb.project(model, x, A=a, b=b).y,
        "object": lambda: in_c(x, flat),
        "one": lambda: (rb.project(model, y, A=matrix, b=side).y for y, _, matrix, side in arrays),
        "layer": lambda: (layer(y, A=matrix, b=side) for y, matrix, side in tensors),
        "learning": lambda: (layer(y, A=matrix, b=side) for y, matrix, side in learning),
    }
    exact = [daqp.solve(eye, f, matrix, side, no_lower, sense, primal_tol=1e-12) for _, f, matrix, side in arrays]
    for name in list(ways)[1:]:
        found = [y.detach().numpy()[0] if torch.is_tensor(y) else y for y in ways[name]()]
        np.testing.assert_allclose(found, [answer[0] for answer in exact], atol=1e-9, err_msg=name)
    times = dict.fromkeys(("daqp", "batch", "object", "one"), np.inf)
    for _ in range(ROUNDS):
        for name in times:
            start = time.process_time()
            if not isinstance(results := ways[name](), np.ndarray):
                collections.deque(results, maxlen=0)  # As in a controller, each is dropped before the next call.
            times[name] = min(times[name], 1e6 * (time.process_time() - start) / count)
    for name in ("layer", "learning"):  # A small difference of large times, so each sample is compared with itself.
        times[name] = np.median(call_times(ways[name]) - call_times(ways["one"]))
    return times, np.mean([np.count_nonzero(answer[3]["lam"]) for answer in exact])


def call_times(way):
    """Each sample's best time, in microseconds."""
    rounds = [np.diff([time.perf_counter(), *(time.perf_counter() for _ in way())]) for _ in range(ROUNDS)]
    return 1e6 * np.min(rounds, axis=0)


def main():
    torch.set_num_threads(1)
    print("| Outputs × rows | Active rows | DAQP, µs | Batch (≥ 2×) | Object file (≥ 2×) | One sample (≥ 1× from 6×24) "
          "| Layer adds, µs (< 25) | With a gradient to record |")  # fmt: skip
    print("|---" * 8 + "|")
    figures = {name: [] for name in ("batch", "object", "one", "layer", "learning")}
    with tempfile.TemporaryDirectory() as folder:
        for size, rows in SIZES:
            model = rb.DisjunctiveModel(size)
            model.add(model.parameter("A", (rows, size)) @ model.outputs <= model.parameter("b", rows))
            layer = rb.DisjunctiveProjectionLayer(model)
            in_c = linked(layer, Path(folder) / str(size))
            for reach in (0.3 / size**0.5, 1.0):  # Predictions near the set, and far from it.
                times, active = measure(model, layer, in_c, rows, reach)
                row = {name: times["daqp"] / times[name] for name in ("batch", "object", "one")}
                added = {name: times[name] for name in ("layer", "learning")}
                cells = [*(f"{ratio:.2f}×" for ratio in row.values()), *(f"{extra:.0f}" for extra in added.values())]
                print(f"| {size}×{rows} | {active:.1f} | {times['daqp']:,.1f} | {' | '.join(cells)} |", flush=True)
                for name, figure in (row | added).items():
                    figures[name] += [figure] * (name != "one" or size >= 6)
    print()
    report("Safety filter, a batch against DAQP, worst case", min(figures["batch"]), "×", at_least=2)
    report("Safety filter, the object file against DAQP, worst case", min(figures["object"]), "×", at_least=2)
    report("Safety filter, one NumPy sample against DAQP, worst case", min(figures["one"]), "×", at_least=1)
    report("Safety filter, what the layer adds at batch 1, worst case", max(figures["layer"]), "µs", at_most=25)
    report("The same, recording a gradient", max(figures["learning"]), "µs", at_most=25)


if __name__ == "__main__":
    main()
