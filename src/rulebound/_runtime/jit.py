"""Numba decorators for kernels and their steps."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numba
from numba.core import types

from rulebound._runtime.cache import attach_cache
from rulebound._runtime.linking import KERNEL_PIPELINE, LIGHT_PIPELINE, STEP_PIPELINE

F = TypeVar("F", bound=Callable[..., Any])

_SHARED_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _refuse_to_interpret(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError(
        "NUMBA_DISABLE_JIT is set, but rulebound's kernels use vector instructions and pointers, and run only "
        "compiled. Unset it, or set it to 0, before Numba is imported."
    )


def kernel(function: F | None = None, *, is_light: bool = False, **options: Any) -> Any:
    """Compile a function that Python calls: cached on disk, free of the GIL, with IEEE division.

    Use as `@kernel` or with Numba's options, as in `@kernel(fastmath=True)`. A kernel that `is_light` has only
    short loops: they are not vectorised, which halves the time that LLVM takes.
    """
    if function is None:
        return functools.partial(kernel, is_light=is_light, **options)
    if numba.config.DISABLE_JIT:
        return _refuse_to_interpret
    pipeline = LIGHT_PIPELINE if is_light else KERNEL_PIPELINE
    dispatcher = numba.njit(function, nogil=True, pipeline_class=pipeline, **_SHARED_OPTIONS, **options)
    attach_cache(dispatcher)
    return dispatcher


def step(function: F | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call, and that allocates nothing.

    It has no Python wrapper, which shortens compilation, and counts no references, so that passing it a `NamedTuple`
    of arrays costs no atomic operations. It may slice arrays, but not create or return them, nor assign one slice to
    another, unless it is given `_nrt=True`.
    """
    if function is None:
        return functools.partial(step, **options)
    options = _SHARED_OPTIONS | {"_nrt": False} | options
    dispatcher = numba.njit(function, no_cpython_wrapper=True, pipeline_class=STEP_PIPELINE, **options)
    if not numba.config.DISABLE_JIT:  # Numba would compile it again for each constant that it is called with.
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, keywords: resolve(tuple(map(types.unliteral, args)), keywords)
    return dispatcher
