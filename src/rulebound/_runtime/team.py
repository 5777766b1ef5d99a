"""Short parallel jobs on torch's own OpenMP threads.

After each parallel torch operation those threads spin for milliseconds, and take the cores from any other pool. A
handover of the GIL also costs 40 µs, which a one-millisecond training step feels. A kernel therefore starts its tasks
on torch's team itself. Without torch or its GNU OpenMP interface, and after a fork, the tasks run on `threads`.

    @step
    def _task(index, count, job): ...

    _tasks = spread(_task)

    @kernel
    def work(team, x, out):
        _tasks(team, (x, out))

    run_team(work, count, x, out)
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rulebound._runtime.threads import run_threads, thread_count

_NO_OPENMP = (0, 0, 0)


def _find_openmp() -> tuple[int, ...]:
    """The addresses of three functions in the OpenMP library that torch has loaded."""
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = [getattr(library, name) for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")]
    except (AttributeError, OSError):
        return _NO_OPENMP
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _forget_openmp() -> None:
    global _openmp
    _openmp = _NO_OPENMP


_openmp: tuple[int, ...] | None = None  # Looked up once torch is loaded; this module does not load it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)  # GNU OpenMP would wait for the parent's threads for ever.


def run_team(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Run the `count` tasks of a kernel made with `spread`, at the same time.

    The kernel's `team` is: the task to run if there is no OpenMP, the numbers of tasks and of threads, and `_openmp`.
    """
    global _openmp
    if _openmp is None and "torch._C" in sys.modules:
        _openmp = _find_openmp()
    if count == 1:
        kernel((0, 1, 0, 0, 0, 0), *arguments)
    elif _openmp and _openmp[0]:  # The whole team starts even for a few tasks: OpenMP ends threads that it omits.
        kernel((0, count, thread_count(), *_openmp), *arguments)
    else:
        run_threads(lambda index: kernel((index, count, 0, *_NO_OPENMP), *arguments), count)


def spread(task: Any) -> Any:
    """A kernel function `(team, job)` that calls the step `task(index, count, job)` as `run_team` asks."""

    def typer(typing_context: Any, team: Any, job: Any) -> Any:
        compiled = task.get_compile_result(types.none(types.intp, types.intp, job))

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            first, count, threads, launch, _, _ = cgutils.unpack_tuple(builder, values[0])
            with builder.if_else(cgutils.is_null(builder, launch)) as (alone, together):
                with alone:
                    context.call_internal(builder, compiled.fndesc, compiled.signature, [first, count, values[1]])
                with together:
                    shared = cgutils.alloca_once_value(
                        builder, cgutils.pack_struct(builder, [*values, cgutils.false_byte])
                    )
                    member = _member_function(context, builder.module, compiled, shared.type)
                    arguments = [member, shared, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
                    _call_address(builder, launch, ir.VoidType(), arguments)
                    with builder.if_then(cgutils.is_true(builder, builder.extract_value(builder.load(shared), 2))):
                        context.call_conv.return_user_exc(builder, RuntimeError, ("A kernel's task failed.",))
            return context.get_dummy_value()

        return types.none(team, job), lower

    return intrinsic(typer)


def _call_address(builder: Any, address: Any, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _member_function(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """What each thread runs: tasks `rank, rank + size, ...`. It takes a pointer to `(team, job, failed)`."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), module.get_unique_name("member"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    team, job = (builder.load(cgutils.gep_inbounds(builder, function.args[0], 0, field)) for field in (0, 1))
    _, count, _, _, *queries = cgutils.unpack_tuple(builder, team)
    rank, size = (builder.zext(_call_address(builder, query, cgutils.int32_t, []), count.type) for query in queries)
    with cgutils.for_range_slice(builder, rank, count, size) as (index, _):
        status, _ = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, [index, count, job]
        )
        with builder.if_then(status.is_error):
            builder.store(cgutils.true_byte, cgutils.gep_inbounds(builder, function.args[0], 0, 2))
    builder.ret_void()
    return function
