"""What the general route keeps of each sample, as one row of numbers."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.chains import needs_branching

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered

OWN_UNITS = -1  # The place of the flag for a sample that was solved in units of its own.


class FaceLayout:
    """A face has the program's point, its duals, stiffness and outputs, and then how the sample was solved: whether for
    float32, with which precision of each parameter, and whether in units of its own.

    Only branching has outputs. The last is the gap that it has left.
    """

    def __init__(self, lowered: "Lowered") -> None:
        (m, n), outputs = lowered.program.shape, 0
        if needs_branching(lowered.program):
            from rulebound.solvers.branching import num_switches, relax

            m, outputs = relax(lowered.program, lowered.width).shape[0], num_switches(lowered.program) + 1
        ends = np.cumsum([0, n, m, n + m, outputs]).tolist()
        self.x, self.duals, self.stiffness, self.outputs = map(slice, ends, ends[1:])
        self._sizes = np.array(lowered.model.parameters.sizes, np.int64)
        self._starts, self.shape = np.cumsum(self._sizes) - self._sizes, (ends[-1] + 2 + len(self._sizes),)

    def pack(self, batch: ProjectionBatch, solution: Any) -> np.ndarray:
        """The faces of a chain's `Solution`."""
        faces = np.empty((len(solution.x), *self.shape))
        faces[:, self.x] = solution.x
        faces[:, self.duals] = solution.duals
        faces[:, self.stiffness] = solution.stiffness
        if self.outputs.start < self.outputs.stop:
            faces[:, self.outputs] = solution.outputs
        self.sign(batch, faces)
        if solution.rescaled:
            faces[list(solution.rescaled), OWN_UNITS] = 1.0
        return faces

    def unpack(self, faces: np.ndarray) -> Any:
        """A `Solution`, in which a sample that had units of its own is UNKNOWN."""
        from rulebound.solvers.interface import Solution

        x, duals, stiffness, outputs = (faces[:, part] for part in (self.x, self.duals, self.stiffness, self.outputs))
        return Solution(np.where(faces[:, OWN_UNITS], UNKNOWN, OPTIMAL), x, duals, stiffness, outputs, None, {})

    def sign(self, batch: ProjectionBatch, faces: np.ndarray) -> None:
        """Write how the samples were solved."""
        codes = batch.precision
        own = codes.tolist() * len(self._sizes) if len(codes) == 1 else codes[self._starts].tolist()
        faces[:, self.outputs.stop :] = [batch.is_single, *own, 0.0]

    def batch(self, predictions: np.ndarray, features: np.ndarray, face: np.ndarray) -> ProjectionBatch:
        """As it was when `face` was signed."""
        is_single, *codes, _ = map(int, face[self.outputs.stop :].tolist())
        if len(set(codes)) > 1:
            precision = np.array(codes, np.int8).repeat(self._sizes)
        else:
            precision = UNIFORM[codes[0] if codes else DOUBLE]
        return ProjectionBatch(predictions, features, precision, bool(is_single))
