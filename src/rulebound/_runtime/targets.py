"""The processors that an object file can be for."""

import re
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from rulebound.errors import ModelError

# For each architecture: the features and the calling convention that its operating systems take for granted.
# Numba lays a kernel out for little-endian words of 64 bits, which a 32-bit processor could handle only with a library.
_ARCHITECTURES = dict.fromkeys(("x86_64", "aarch64", "arm64", "wasm32"), ("", ""))
_ARCHITECTURES["riscv64"] = "+m,+a,+f,+d,+c", "lp64d"


class Target(NamedTuple):
    triple: str
    machine: Any
    is_elf: bool
    has_two_versions: bool  # Whether the code is there twice, with and without AVX2.


def find_target(triple: str | None) -> Target:
    """By default, this machine's architecture and system."""
    triple = llvm.get_process_triple() if triple is None else triple
    is_triple = isinstance(triple, str) and re.fullmatch(r"\w+(-[\w.]+){1,3}", triple, re.ASCII)
    if not is_triple or (architecture := triple.split("-")[0]) not in _ARCHITECTURES:
        raise ModelError(
            f'the target must be an LLVM triple such as "aarch64-unknown-linux-gnu", not {triple!r}, for one of these '
            f"architectures: {', '.join(_ARCHITECTURES)}"
        )
    if triple.split("-")[1] in ("linux", "none", "wasi", "wasip1"):  # As GCC writes it, without a vendor.
        triple = triple.replace("-", "-unknown-", 1)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features, abi = _ARCHITECTURES[architecture]
    machine = llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=3, reloc="default" if architecture == "wasm32" else "pic", codemodel="small", abiname=abi
    )
    # Asking the processor takes assembly, which llvmlite can read only for the architecture that it runs on.
    has_two_versions = architecture == "x86_64" and llvm.get_process_triple().startswith("x86_64")
    return Target(triple, machine, llvm.get_object_format(triple) == "ELF", has_two_versions)
