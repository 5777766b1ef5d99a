"""What `project` and `solve` return."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.declarations import symbols_in
from rulebound.modeling.text import shorten
from rulebound.programs.status import Status
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.duals import Duals
from rulebound.projection.projector import Projector
from rulebound.solvers.search.solver import Projections


@dataclasses.dataclass(eq=False)
class ProjectionResult:
    """What `project` or `solve` found. The fields are tensors if a tensor came in, and else NumPy arrays.

    Attributes:
        y: `[..., n]`, the outputs, NaN where a sample has no point. A tensor carries gradients.
        status: `[...]`, values of `Status`; for one sample, the `Status` itself.
        distance: `[...]`, the norm of `(y − ŷ) / scale`, before any rounding to float32.
        objective: `[...]`, the model's objective, or else half the squared distance (with L1, the distance), with the
            prices of soft constraints. A tensor carries gradients.
        bound: `[...]`, a proved limit on how good the distance, or after `solve` the objective, can be.
        choices: `[..., rules]`, for each rule the first disjunct that holds at `y`, or -1 if none does.
        model: the numeric problem that was solved; print it.
    """

    __module__ = "rulebound"

    _columns: Any  # The outputs, and then the variables.
    status: Any | Status
    _projector: Projector
    _arrays: tuple[Any, ...] | Callable[[], tuple[Any, ...]]  # Points, predictions, features, precision and faces.
    _reader: Callable[[str | None], Any] | None = None  # Of duals by name, or of the objective, with gradients.

    @functools.cached_property
    def y(self) -> Any:
        n = self._projector.model.num_outputs
        return self._columns if self._columns.shape[-1] == n else self._columns[..., :n]

    def value(self, name: str) -> Any:
        """`[..., *shape]`, of the variable or the output of that name. A tensor carries gradients."""
        written = self._projector.model.statement
        if name in written.variables:
            variable = written.variables[name]
            first = symbols_in([variable])[0].index
            values = self._columns[..., first : first + variable.size]
            return values.reshape((*self._columns.shape[:-1], *variable.shape))[()]
        if name not in written.names:
            known = shorten(", ".join(written.variables)) or "none"
            raise ModelError(f"no variable or output is named {name!r}; the variables are: {known}")
        return self._columns[..., written.names.index(name)][()]

    def dual(self, name: str) -> Any:
        """`[..., *shape]`, the objective's rise for a unit more on the right of each row of that constraint.

        Rules and whole numbers keep the choices that they made. A tensor carries gradients.
        """
        return self._like_y(self._reader(name) if self._reader else self._duals.of(name))

    @functools.cached_property
    def distance(self) -> Any:
        if self._projector.model.statement.objective is not None:
            raise ModelError("this model has an objective in place of the distance; read `objective`")
        return self._like_y(self._distances())

    @functools.cached_property
    def objective(self) -> Any:
        return self._like_y(self._reader(None) if self._reader else self._objectives())

    @functools.cached_property
    def bound(self) -> Any:
        (batch, found), written = self.as_batch(), self._projector.model.statement
        if written.objective is None:
            reached, loosest = self._distances(), 0.0
        else:
            reached, loosest = self._objectives(), np.inf if written.maximizes else -np.inf
        bounds = np.full(len(reached), loosest)
        if hasattr(self._projector.solver, "lower_bounds"):
            proved = self._projector.solver.lower_bounds(batch.predictions, batch.features, found)
            if written.maximizes:  # Solvers minimise its negative.
                bounds = np.fmax(np.fmin(bounds, -proved), reached)
            else:
                bounds = np.fmin(np.fmax(bounds, proved), reached)
        return self._like_y(np.where(found.statuses == Status.OPTIMAL, reached, bounds))

    @functools.cached_property
    def choices(self) -> Any:
        points, _, features, precision, _ = self._read()
        return self._like_y(self._projector.model.measure(points, features, choices_at=precision)[2])

    @property
    def model(self) -> Any:
        return self._projector.problem

    def _read(self) -> tuple[Any, ...]:
        """Under `torch.func`, tensors hold no data, so they are read only when asked for."""
        return self._arrays() if callable(self._arrays) else self._arrays

    def as_batch(self) -> tuple[ProjectionBatch, Projections]:
        """The inputs and the answers, as the solvers had them."""
        points, predictions, features, precision, faces = self._read()
        statuses = np.array(self.status if isinstance(self.status, Status) else self.status.tolist(), np.int8)
        found = Projections(points, points[:, :0], faces, statuses.reshape(-1))
        return ProjectionBatch(predictions, features, precision, False), found

    @functools.cached_property
    def _duals(self) -> Duals:
        return Duals(self._projector, *self.as_batch())

    def _distances(self) -> np.ndarray:
        points, predictions = self._read()[:2]
        return self._projector.model.distance(points, predictions, self._projector.options.norm)

    def _objectives(self) -> np.ndarray:
        points, predictions, features = self._read()[:3]
        return self._projector.model.objective(points, predictions, features, self._projector.options.norm)

    def _like_y(self, values: Any) -> Any:
        shape = (*self._columns.shape[:-1], *values.shape[1:])
        if isinstance(self._columns, np.ndarray):
            return values.reshape(shape)[()]
        torch = sys.modules["torch"]
        with torch.enable_grad():  # A field that is first read in `no_grad`, to log it, is kept for later.
            return torch.as_tensor(values).reshape(shape).to(self._columns.device)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "y": self._columns,
            "status": self.status,
            "projection": self._projector.to_plain(),
            "arrays": self._read(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._columns, self.status, self._arrays = state["y"], state["status"], state["arrays"]
        self._projector = Projector.from_plain(state["projection"])

    def __repr__(self) -> str:
        last = "distance" if self._projector.model.statement.objective is None else "objective"
        return f"ProjectionResult(y={self.y!r}, status={self.status!r}, {last}={getattr(self, last)})"
