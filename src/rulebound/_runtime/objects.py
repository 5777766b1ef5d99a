"""A step and its record as an object file, which a C program links and runs without Python.

The file has two functions. `NAME_init(workspace)` sets the record up, from an image in read-only data, and
`NAME_VERB(a, b, c, workspace)` calls the step with the record and three addresses. The code depends only on the step
and the target, so it is kept on disk, and each export stamps its own name and image on it.
"""

import contextlib
import re
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from rulebound._runtime import elf
from rulebound._runtime.cache import remembered
from rulebound._runtime.images import unpack, write_image
from rulebound._runtime.structs import Struct
from rulebound._runtime.targets import Target

_HEAD_BYTES = 64  # The workspace starts with whether the processor has AVX2.
_SECTION, _BLANK = ".rodata.image", "blank"
_IN_LIBM = {"numba_frexp": "frexp", "numba_ldexp": "ldexp", "numba_nextafterf": "nextafterf"}
_DEFINITION = re.compile(r"^define .*\)( \w*unnamed_addr)?", re.MULTILINE)  # Up to where its attributes go.
_ALLOWED = re.compile(r"llvm\..*|frexp|ldexp|nextafterf|hypot|exp2?|log2?|pow|sqrt|a?(sin|cos|tan)|tanh|mem\w+")

# Pointers are spelled as LLVM 15 needs them, which later versions also read.
_FUNCTIONS = """
@image = private constant [{size} x i8] c"{image}", {section}align 8
declare i32 @unpack(i64*, i8**, i64, i64)
declare i32 @plain(i64*, i8**, i64*, i64, i64, i64)
declare i32 @wide(i64*, i8**, i64*, i64, i64, i64)
define void @{name}_init(i64* %workspace) nounwind {{
  %result = alloca i64
  %error = alloca i8*
  %record = getelementptr i64, i64* %workspace, i64 {head}
  %block = ptrtoint i64* %record to i64
  %words = ptrtoint [{size} x i8]* @image to i64
  call i32 @unpack(i64* %result, i8** %error, i64 %words, i64 %block)
  %is_wide = call i64 @has_avx2()
  store i64 %is_wide, i64* %workspace
  ret void
}}
define i32 @{name}_{verb}(double* %first, double* %second, double* %third, i64* %workspace) nounwind {{
  %result = alloca i64
  %error = alloca i8*
  %record = getelementptr i64, i64* %workspace, i64 {head}
  %a = ptrtoint double* %first to i64
  %b = ptrtoint double* %second to i64
  %c = ptrtoint double* %third to i64
  %flag = load i64, i64* %workspace
  %is_wide = icmp ne i64 %flag, 0
  %version = select i1 %is_wide, {entry} @{wide}, {entry} @plain
  %raised = call i32 %version(i64* %result, i8** %error, i64* %record, i64 %a, i64 %b, i64 %c)
  %long = load i64, i64* %result
  %status = trunc i64 %long to i32
  %has_failed = icmp ne i32 %raised, 0
  %outcome = select i1 %has_failed, i32 {failure}, i32 %status
  ret i32 %outcome
}}
"""
_NO_AVX2 = "define private i64 @has_avx2() nounwind { ret i64 0 }"
# Intel's manual, volume 1, 14.7.1: leaf 1 has FMA, OSXSAVE and AVX, the system saves the registers, leaf 7 has AVX2.
_ASK_AVX2 = """
define private i64 @has_avx2() nounwind {
  %one = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 1, i32 0)
  %features = extractvalue {i32, i32, i32, i32} %one, 2
  %wanted = and i32 %features, u0x18001000
  %has_avx = icmp eq i32 %wanted, u0x18001000
  br i1 %has_avx, label %further, label %no
further:
  %control = call {i32, i32} asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)
  %state = extractvalue {i32, i32} %control, 0
  %saved = and i32 %state, 6
  %is_saved = icmp eq i32 %saved, 6
  %seven = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 7, i32 0)
  %extended = extractvalue {i32, i32, i32, i32} %seven, 1
  %bit = and i32 %extended, 32
  %has_bit = icmp ne i32 %bit, 0
  %both = and i1 %is_saved, %has_bit
  %answer = zext i1 %both to i64
  ret i64 %answer
no:
  ret i64 0
}
"""


def write_object(entry: Any, record: Struct, target: Target, name: str, verb: str, failure: int) -> tuple[bytes, int]:
    """The file, and the size of its workspace. `failure` is what the function returns if the step raises."""
    image = write_image(record)
    data, kind = image.words.tobytes(), record._numba_type_
    key = target.triple, target.has_two_versions, str(kind), verb, failure
    work, workspace_bytes = "compiling the object file's code", _HEAD_BYTES + image.block_bytes

    def optimise() -> bytes:
        code = _optimised(unpack, (types.int64,) * 2, "unpack", target)
        arguments = kind, types.int64, types.int64, types.int64
        code.link_in(_optimised(entry, arguments, "plain", target))
        if target.has_two_versions:
            code.link_in(_optimised(entry, arguments, "wide", target, "+avx2,+fma"))
        return code.as_bitcode()

    def emit(name: str, data: bytes) -> bytes:
        text = _FUNCTIONS.format(
            name=name,
            verb=verb,
            failure=failure,
            head=_HEAD_BYTES // 8,
            size=len(data),
            image="\\" + data.hex("\\"),
            section=f'section "{_SECTION}", ' if target.is_elf else "",
            wide="wide" if target.has_two_versions else "plain",
            entry="i32 (i64*, i8**, i64*, i64, i64, i64)*",
        )
        module = _retarget(text + (_ASK_AVX2 if target.has_two_versions else _NO_AVX2), target)
        module.link_in(llvm.parse_bitcode(remembered(entry.py_func, key, optimise, work)))
        _hide_all_but(module, f"{name}_init", f"{name}_{verb}")
        module.verify()
        return target.machine.emit_object(module)

    if not target.is_elf:
        return emit(name, data), workspace_bytes
    blank = remembered(entry.py_func, (*key, _BLANK), lambda: emit(_BLANK, bytes(8)), work)
    names = {f"{_BLANK}_{suffix}": f"{name}_{suffix}" for suffix in ("init", verb)}
    return elf.restamp(blank, names, _SECTION, data), workspace_bytes


def _retarget(text: str, target: Target) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.machine.target_data)
    return module


def _hide_all_but(module: Any, *names: str) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration:
            symbol.linkage = llvm.Linkage.external if symbol.name in names else llvm.Linkage.private


def _optimised(step: Any, arguments: tuple[Any, ...], name: str, target: Target, features: str = "") -> Any:
    """A step and all that it calls, in a module where it alone is visible, under that name."""
    step.compile(arguments)
    compiled = step.overloads[arguments]
    with global_compiler_lock, contextlib.suppress(RuntimeError):  # Numba's own library links what it calls here.
        compiled.library.finalize()
    # llvmlite has no call that sets a function's target features, so they go into the text.
    attributes = f'nounwind "target-features"="{features}"' if features else "nounwind"
    module = _retarget(_DEFINITION.sub(rf"\g<0> {attributes}", compiled.library.get_llvm_str()), target)
    module.get_function(compiled.fndesc.llvm_func_name).name = name
    for function in module.functions:
        function.name = _IN_LIBM.get(function.name, function.name)
    _hide_all_but(module, name)
    builder = llvm.create_pass_builder(target.machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    needed = [symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration]
    if foreign := [symbol for symbol in needed if not _ALLOWED.fullmatch(symbol)]:
        raise RuntimeError(f"this version of Numba makes the kernels need {foreign}, which a C program does not have")
    return module
