"""Export layers, link them all into one C program, and run it on their samples."""

import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest


class Machine(NamedTuple):
    target: str | None
    compiler: tuple
    emulator: tuple = ()


HOST = Machine(None, ("gcc",))
WITHOUT_AVX = Machine(
    "x86_64-unknown-linux-gnu", ("x86_64-linux-gnu-gcc", "-static"), ("qemu-x86_64", "-cpu", "qemu64")
)
ARM = Machine("aarch64-unknown-linux-gnu", ("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",))

# The workspace starts dirty, and is followed by a byte that must stay as it is.
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static void serve(void (*init)(void *), int (*project)(const double *, const double *, double *, void *),
                  size_t bytes, size_t outputs, size_t parameters, size_t count) {
    unsigned char *workspace = aligned_alloc(64, bytes + 64);
    double *input = malloc(8 * (outputs + parameters));
    memset(workspace, 0xA5, bytes + 64);
    init(workspace);
    while (count-- && fread(input, 8, outputs + parameters, stdin)) {
        double status = project(input, parameters ? input + outputs : NULL, input, workspace);
        fwrite(&status, 8, 1, stdout);
        fwrite(input, 8, outputs, stdout);
    }
    if (workspace[bytes] != 0xA5) exit(1);
}
#define SERVE(name, NAME, count) \
    serve(name##_init, name##_project, NAME##_WORKSPACE_BYTES, NAME##_OUTPUTS, NAME##_PARAMETERS, count);
"""


def run_linked(jobs, folder, machine=HOST):
    """For each `(layer, predictions, parameters)`, the statuses and the outputs. Parameters are per sample."""
    for program in (machine.compiler[0], *machine.emulator[:1]):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    names = [layer.to_object(folder / f"m{k}.o", target=machine.target) for k, (layer, _, _) in enumerate(jobs)]
    calls = "".join(f"SERVE({name}, {name.upper()}, {len(job[1])})\n" for name, job in zip(names, jobs, strict=True))
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    (folder / "main.c").write_text(f"{includes}{MAIN}int main(void) {{\n{calls}return 0;\n}}\n")
    flags = "-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"
    objects = [f"{name}.o" for name in names]
    subprocess.run([*machine.compiler, *flags, "main.c", *objects, "-lm", "-o", "main"], cwd=folder, check=True)
    inputs = [
        np.hstack([x, *(np.reshape(given[name], (len(x), -1)) for name in layer.model.parameters.shapes)], dtype=float)
        for layer, x, given in jobs
    ]
    stream = b"".join(rows.tobytes() for rows in inputs)
    done = subprocess.run([*machine.emulator, folder / "main"], input=stream, capture_output=True, check=True)
    parts = np.split(np.frombuffer(done.stdout), np.cumsum([x.size + len(x) for _, x, _ in jobs])[:-1])
    tables = [part.reshape(len(x), -1) for part, (_, x, _) in zip(parts, jobs, strict=True)]
    return [(table[:, 0].astype(int), table[:, 1:]) for table in tables]
