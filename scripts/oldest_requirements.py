"""Print each of the library's dependencies pinned to the least version that `pyproject.toml` allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    least = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
    assert least, f"{requirement} declares no least version"
    print("==".join(least.groups()))
