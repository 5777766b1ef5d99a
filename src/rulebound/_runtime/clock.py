"""The clock of a sample's time limit. It skips the time that kernels take to compile or to load."""

import threading
import time

from numba.core import event


class _Compilations(event.Listener):
    """Numba takes its compiler's lock again at each level of a compilation, and other threads may wait for it."""

    def __init__(self) -> None:
        self.seconds, self._last_end, self._own = 0.0, -float("inf"), threading.local()

    def on_start(self, _: event.Event) -> None:
        vars(self._own).setdefault("starts", []).append(time.perf_counter())

    def on_end(self, _: event.Event) -> None:
        if not (starts := vars(self._own).get("starts")):  # This module was imported during the compilation.
            return
        start = starts.pop()
        if not starts:
            last, self._last_end = self._last_end, time.perf_counter()
            self.seconds += self._last_end - max(start, last)


_COMPILATIONS = _Compilations()
event.register("numba:compiler_lock", _COMPILATIONS)


def now() -> float:
    return time.perf_counter() - _COMPILATIONS.seconds
