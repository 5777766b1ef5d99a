"""From the end of `import torch` to each part's first forward and backward pass, with a cold and a warm cache."""

import os
import re
import subprocess
import sys
import tempfile

from common import ROOT, report

README = "example of the README"
FIRST_CALLS = {
    README: re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0],
    "projection": """
import rulebound as rb
model = rb.DisjunctiveModel(2)
model.add([model.outputs.sum() >= 0.8, *((y <= 0.25) | (y >= 0.75) for y in model.outputs)])
rb.DisjunctiveProjectionLayer(model)(torch.rand(8, 2, requires_grad=True)).sum().backward()
""",
    "lifted hull": """
import rulebound as rb
model = rb.DisjunctiveModel(2)
model.add([model.outputs.sum() >= 0.8, *((y <= 0.25) | (y >= 0.75) for y in model.outputs)])
rb.DisjunctiveProjectionLayer(model, formulation="cnf")(torch.rand(8, 2, requires_grad=True)).sum().backward()
""",
    "gate step": """
from rulebound import logic
logic.LogicNet(16, [100, 100], 2)(torch.rand(8, 16)).sum().backward()
""",
    "rollout": """
from rulebound import multistage as ms
stage = ms.Stage()
stock, demand, order = stage.state("stock", lower=0), stage.uncertainty("demand"), stage.variable("order", lower=0)
stage.add(stock.outgoing == stock.incoming + order - demand)
stage.minimize(order + 0.1 * stock.outgoing)
problem = ms.Problem([stage] * 4, [0], lambda count, rng: rng.random((count, 4, 1)))
ms.rollout(problem, ms.TargetPolicy(problem), problem.sample(8)).objective.sum().backward()
""",
}


def seconds(code, cache):
    program = f"import time, torch\nstart = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    return float(done.stdout), "compiling" in done.stderr


for name, code in FIRST_CALLS.items():
    with tempfile.TemporaryDirectory() as cache:
        (cold, announced), (warm, recompiled) = seconds(code, cache), seconds(code, cache)
    assert announced and not recompiled
    report(f"first {name}, cold cache", cold, "s", at_most=8 if name == README else 30)
    report(f"first {name}, warm cache", warm, "s", at_most=2)
report("import rulebound", seconds("import rulebound", "")[0] * 1e3, "ms")
