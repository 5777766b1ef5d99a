"""Random models in disguise against enumeration with DAQP: `python benchmarks/projection_guarantee.py [count]`.

Each is written in units from 1e-9 to 1e9, and with any of: a unit for each output, with or without its scale; offsets
up to 1e9 units; loose limits; strict rows; float32 data. One in fifty uses the L1 norm. 20,000 take about five minutes.
"""

import sys
from collections import Counter

from common import report
from projection_cases import disguises
from tqdm import trange

count, tally = int(sys.argv[1]) if sys.argv[1:] else 20_000, Counter()
for seed in trange(count, leave=False, disable=None):
    for verdict in disguises.verdicts(seed, "l2" if seed % 50 else "l1"):
        is_wrong = verdict not in ("right", "unanswered", "within tolerance")
        tally["wrong" if is_wrong else verdict] += 1
        if is_wrong:
            print(f"seed {seed}: {verdict}", flush=True)
report(f"projection: wrong answers on {count:,} disguised models", tally["wrong"], "", at_most=0)
report("projection: unanswered on those", 100 * tally["unanswered"] / tally.total(), "%", at_most=0.1)
report("projection: answers on those that use the tolerance of an output with no scale", tally["within tolerance"], "")
