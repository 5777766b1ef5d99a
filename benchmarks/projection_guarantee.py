"""Random models in disguise against enumeration with DAQP: `python benchmarks/projection_guarantee.py [count]`.

Each is written in units from 1e-9 to 1e9, and with any of: a unit for each output, with or without its scale; offsets
up to 1e9 units; loose limits; strict rows; float32 data. One in fifty uses the L1 norm. 20,000 take about five minutes.
"""

import sys

from common import report
from projection_cases import disguises
from tqdm import trange

count, answers, unanswered, wrong = int(sys.argv[1]) if sys.argv[1:] else 20_000, 0, 0, 0
for seed in trange(count, leave=False, disable=None):
    verdicts = disguises.verdicts(seed, "l2" if seed % 50 else "l1")
    answers, unanswered = answers + len(verdicts), unanswered + verdicts.count("unanswered")
    for complaint in [verdict for verdict in verdicts if verdict not in ("right", "unanswered")]:
        wrong += 1
        print(f"seed {seed}: {complaint}", flush=True)
report(f"projection: wrong answers on {count:,} disguised models", wrong, "", at_most=0)
report("projection: unanswered on those", 100 * unanswered / answers, "%", at_most=0.1)
