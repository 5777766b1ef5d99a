"""The exact projection through the layer, against DAQP's big-M MIQP, on the outside benchmark cases.

Each batch is 1,024 inputs: the case's own, then random mixes of them. Ours is forward plus backward in float64; DAQP
is forward alone, with its workspace set up once.
"""

import subprocess
import sys
import time

import daqp
import numpy as np
import torch
from common import best_time, report
from projection_cases import LARGE, SMALL, batch_of, big_m, casefiles, compare, forward_backward, load, resident

import rulebound as rb

BATCH = 1024
DAQP_CAP = 0.3  # Seconds a sample. A case in which any sample takes this long has no ratio.
DAQP_BUDGET = 1.5  # Seconds a case.


def time_daqp(case, inputs, keywords, distances):
    """Seconds a sample, and how many samples hit the cap. Checks the answers that it finishes."""
    n, parameters = case["n"], keywords.get("p", [()] * len(inputs))
    a, upper, lower, sense = big_m(case, parameters[0])
    weight = np.full(a.shape[1] - n, 1e-3 * casefiles.unit(case) ** 2)  # Of z² − z, which is zero at binaries.
    solver = daqp.Model()
    solver.setup(np.diag(np.r_[np.ones(n), weight]), np.r_[-inputs[0], -weight / 2], a, upper, lower, sense)
    solver.settings = {"time_limit": DAQP_CAP, "iter_limit": 10**9}
    times, capped = [], 0
    for x, p, distance in zip(inputs, parameters, distances, strict=True):
        change = {"f": np.r_[-x, -weight / 2], "sense": sense.copy()}
        if keywords:
            _, change["bupper"], change["blower"], _ = big_m(case, p)
        start = time.perf_counter()
        solver.update(**change)
        y = solver.solve()[0]
        times.append(time.perf_counter() - start)
        if times[-1] >= DAQP_CAP:
            capped += 1
        elif abs(np.linalg.norm(y[:n] - x) - distance) > 1e-3 * casefiles.unit(case):
            print(f"DAQP's distance is {np.linalg.norm(y[:n] - x)}, ours {distance}")
        if sum(times) > DAQP_BUDGET:
            break
    return np.mean(times), f"{capped} of {len(times)} samples stopped at {DAQP_CAP} s" if capped else ""


def print_memory():
    """In a process of its own, since the peak only rises: one line a case, in MB."""
    torch.set_num_threads(2)
    for name in SMALL + LARGE:
        case = load(name)
        layer = rb.DisjunctiveProjectionLayer(casefiles.build(case))
        if name == SMALL[0]:
            forward_backward(layer, *batch_of(case, 1))()  # Loads the kernels.
        call = forward_backward(layer, *batch_of(case, BATCH))
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Resets the peak to what is resident now.
        before = resident("VmRSS")
        call()
        print(resident("VmHWM") - before)


def main():
    for name in SMALL + LARGE:
        case = load(name)
        model = casefiles.build(case)
        layer, (inputs, keywords) = rb.DisjunctiveProjectionLayer(model), batch_of(case, BATCH)
        result = rb.project(model, inputs, **keywords)
        assert (result.status == rb.Status.OPTIMAL).all()
        seconds = {}
        for threads in (2, 1):
            torch.set_num_threads(threads)
            seconds[threads] = best_time(forward_backward(layer, inputs, keywords), 0.2) / BATCH
        peer, capped = time_daqp(case, inputs, keywords, result.distance)
        compare(
            f"exact projection, {name}: against DAQP", seconds[1], peer, 10 if name in SMALL else 100, capped=capped
        )
        report(f"exact projection, {name}: two threads", seconds[2] * 1e6, "us")
        single = best_time(forward_backward(layer, *batch_of(case, 1)), 0.1)
        report(f"exact projection, {name}: batch 1", single * 1e6, "us")
    if sys.platform == "linux":
        lines = subprocess.run([sys.executable, __file__, "memory"], capture_output=True, text=True, check=True).stdout
        for name, line in zip(SMALL + LARGE, lines.split(), strict=True):
            report(f"exact projection, {name}: rise in peak memory", float(line), "MB", at_most=100)


if __name__ == "__main__":
    print_memory() if sys.argv[1:] == ["memory"] else main()
