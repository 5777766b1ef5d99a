"""The kernel cache, structs, and what importing a part loads."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numba.core.compiler import Compiler

import rulebound
from rulebound._runtime import linking
from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-B", "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.fixture
def package(tmp_path):
    """A copy of the runtime, with a kernel whose step is in another file."""
    folder = tmp_path / "rulebound"
    shutil.copytree(
        Path(rulebound.__file__).parent / "_runtime", folder / "_runtime", ignore=shutil.ignore_patterns("__py*")
    )
    shutil.copy(Path(rulebound.__file__).parent / "errors.py", folder)
    (folder / "__init__.py").touch()
    (folder / "inner.py").write_text("from rulebound._runtime.jit import step\n@step\ndef value():\n    return 1\n")
    imports = "from rulebound._runtime.jit import kernel\nfrom rulebound.inner import value\n"
    (folder / "outer.py").write_text(imports + "@kernel\ndef run():\n    return value()\n")
    return folder


CALL = "from rulebound.outer import run; print(run())"


def test_the_cache_is_used_until_a_callee_changes(package):
    results = [python(CALL, PYTHONPATH=str(package.parent)) for _ in range(2)]
    (package / "inner.py").write_text((package / "inner.py").read_text().replace("return 1", "return 2"))
    results.append(python(CALL, PYTHONPATH=str(package.parent)))
    assert [(value, "compiling" in log) for value, log in results] == [("1", True), ("1", False), ("2", True)]


def test_kernels_run_where_nothing_can_be_cached(package):
    blocked = package / "__pycache__"
    blocked.touch()  # A file in the folder's place, since permissions do not stop root.
    value, log = python(
        CALL, PYTHONPATH=str(package.parent), NUMBA_CACHE_DIR="", XDG_CACHE_HOME=str(blocked), HOME=str(blocked)
    )
    assert value == "1" and "NUMBA_CACHE_DIR" in log


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:1000] + bytes(900) + data[1900:]]
)
def test_a_damaged_cache_is_compiled_again_and_mended(package, damage):
    environment = {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(package / "cache")}
    python(CALL, **environment)
    (file,) = package.glob("cache/*/*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    results = [python(CALL, **environment) for _ in range(2)]
    assert [(value, "compiling" in log) for value, log in results] == [("1", True), ("1", False)]


def test_a_failed_write_costs_only_the_cache(package):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
    value, log = python(full_disk + CALL, PYTHONPATH=str(package.parent), NUMBA_CACHE_DIR=str(package / "cache"))
    assert value == "1" and "cannot keep compiled kernels" in log
    assert not list(package.glob("cache/*/*"))


def test_disabling_the_compiler_is_named_as_the_cause(package):
    code = "from rulebound.outer import run\ntry: run()\nexcept RuntimeError as error: print(error)"
    assert "NUMBA_DISABLE_JIT is set" in python(code, PYTHONPATH=str(package.parent), NUMBA_DISABLE_JIT="1")[0]


def test_kernels_run_without_the_private_names_of_numba(package):
    code = """
from numba.core import caching, codegen, compiler
library, codegen.JITCodeLibrary = codegen.JITCodeLibrary, object
caching.FunctionCache = lambda function: None
from rulebound._runtime import linking
codegen.JITCodeLibrary = library
assert linking.KERNEL_PIPELINE is compiler.Compiler
"""
    value, log = python(code + CALL, PYTHONPATH=str(package.parent))
    assert value == "1" and "on every run" in log
    assert linking.KERNEL_PIPELINE is not Compiler  # The installed Numba has them.


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import rulebound", ["torch", "numba", "numpy"]),
        ("import rulebound as rb; rb.DisjunctiveModel(2)", ["torch", "casadi", "highspy"]),
        ("from rulebound import logic; logic.LogicNet", ["casadi", "highspy", "rulebound.solvers"]),
    ],
)
def test_a_part_loads_only_what_it_uses(code, absent):
    assert python(f"{code}; import sys; print([name for name in {absent} if name in sys.modules])")[0] == "[]"


class Inner(NamedTuple):
    matrix: np.ndarray
    factor: float


@dataclasses.dataclass
class Outer:
    inner: Inner
    out: np.ndarray
    calls: int = 0
    is_odd: bool = False


@step
def row_sum(inner, row):
    total = 0.0
    for value in inner.matrix[row][1:]:
        total += inner.factor * value
    return total


@kernel
def advance(outer):
    outer.out[outer.calls] = row_sum(outer.inner, outer.calls) + outer.is_odd
    outer.calls, outer.is_odd = outer.calls + 1, not outer.is_odd


def test_a_struct_shares_its_arrays_and_keeps_its_numbers():
    matrix, out = np.arange(12, dtype=np.int16).reshape(3, 4), np.zeros(3)
    struct = Struct(Outer(Inner(matrix, 0.5), out))
    for _ in range(3):
        advance(struct)
    np.testing.assert_array_equal(out, 0.5 * matrix[:, 1:].sum(1) + [0, 1, 0])
