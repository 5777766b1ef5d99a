"""The clock of a sample's time limit. It stands still while its thread compiles or loads a kernel, or waits to.

Each thread has its own, so only readings from one thread can be compared.
"""

import threading
import time

from numba.core import event


class _Compilations(event.Listener, threading.local):
    """Numba takes its compiler's lock again at each level of a compilation."""

    def __init__(self) -> None:
        self.seconds, self._starts = 0.0, list[float]()

    def on_start(self, _: event.Event) -> None:
        self._starts.append(time.perf_counter())

    def on_end(self, _: event.Event) -> None:
        if len(self._starts) == 1:
            self.seconds += time.perf_counter() - self._starts[0]
        del self._starts[-1:]  # There is none if this module was imported during the compilation.


_COMPILATIONS = _Compilations()
event.register("numba:compiler_lock", _COMPILATIONS)


def now() -> float:
    return time.perf_counter() - _COMPILATIONS.seconds
