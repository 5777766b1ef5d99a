"""`make bench`: run the speed benchmarks one after another, and print one table of figures and targets.

python benchmarks/all.py                # Speed and memory: about twelve minutes.
python benchmarks/all.py --quality      # Also the training runs and the agreement check: about an hour more.
python benchmarks/all.py --stored       # Only print the figures of the last runs.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from common import RESULTS, format_row

SPEED = [
    *("projection", "projection_hulls", "projection_scale", "projection_interfaces"),
    *("projection_convex", "projection_discrete", "projection_filter"),
    *("logic", "circuits", "logic_features"),
    *("multistage", "multistage_features", "stages"),
    "startup",
]
QUALITY = [
    "guarantee",
    "projection_guarantee",
    "bounds",
    "logic_luts",
    "projection_demo",
    "projection_agreement",
    "logic_accuracy",
    "multistage_quality",
    "multistage_stress",
    "stage_policies",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--quality", action="store_true")
parser.add_argument("--stored", action="store_true")
arguments = parser.parse_args()

failed = []
for name in [] if arguments.stored else SPEED + QUALITY * arguments.quality:
    print(f"\nRunning {name}", flush=True)
    (RESULTS / f"{name}.json").unlink(missing_ok=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
        failed.append(name)

verdicts = []
for name in SPEED + QUALITY * (arguments.quality or arguments.stored):
    file = RESULTS / f"{name}.json"
    print(f"\n{name}{': FAILED, so figures are missing' * (name in failed)}{': not run' * (not file.exists())}")
    for row in json.loads(file.read_text()) if file.exists() else []:
        print(f"  {format_row(row)}")
        verdicts.append(row["verdict"])
print(f"\n{verdicts.count('met')} targets met, {verdicts.count('MISSED')} missed.")
sys.exit(bool(failed))
