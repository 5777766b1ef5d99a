"""What `project` returns."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.programs.status import Status
from rulebound.projection.projector import Projector


@dataclasses.dataclass(eq=False)
class ProjectionResult:
    """What `project` found. The fields are tensors if a tensor came in, and else NumPy arrays.

    Attributes:
        y: `[..., n]`, the projected points, NaN where a sample has none. A tensor carries gradients.
        status: `[...]`, values of `Status`; for one sample, the `Status` itself.
        distance: `[...]`, the norm of `(y − ŷ) / scale`, before any rounding to float32.
        choices: `[..., rules]`, for each rule the first disjunct that holds at `y`, or -1 if none does.
        model: the numeric problem that was solved; print it.
    """

    __module__ = "rulebound"

    y: Any
    status: Any | Status
    _projector: Projector
    _arrays: tuple[Any, ...] | Callable[[], tuple[Any, ...]]  # Points, predictions, features and precision.

    @functools.cached_property
    def distance(self) -> Any:
        points, predictions = self._read()[:2]
        moves = (points - predictions) / self._projector.model.units.scale
        return self._like_y(np.linalg.norm(moves, 1 if self._projector.options.norm == "l1" else 2, axis=1))

    @functools.cached_property
    def choices(self) -> Any:
        points, _, features, precision = self._read()
        return self._like_y(self._projector.model.measure(points, features, choices_at=precision)[2])

    @property
    def model(self) -> Any:
        return self._projector.problem

    def _read(self) -> tuple[Any, ...]:
        """Under `torch.func`, tensors hold no data, so they are read only when asked for."""
        return self._arrays() if callable(self._arrays) else self._arrays

    def _like_y(self, values: np.ndarray) -> Any:
        values = values.reshape(tuple(self.y.shape[:-1]) + values.shape[1:])
        if isinstance(self.y, np.ndarray):
            return values[()]
        return sys.modules["torch"].from_numpy(values).to(self.y.device)

    def __getstate__(self) -> dict[str, Any]:
        return {"y": self.y, "status": self.status, "projection": self._projector.to_plain(), "arrays": self._read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.y, self.status, self._arrays = state["y"], state["status"], state["arrays"]
        self._projector = Projector.from_plain(state["projection"])

    def __repr__(self) -> str:
        return f"ProjectionResult(y={self.y!r}, status={self.status!r}, distance={self.distance})"
