"""Exact linear algebra on a face of a quadratic program: polishing an interior point, and its sensitivity."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.program import Answer, Instance
from rulebound.programs.status import OPTIMAL

_PROXIMAL = 1e-11  # Beside the flattest slope. It keeps the system regular, and refinement removes its bias.
_REFINEMENTS = 6
_CHANGES = 100  # Of the face, in one polish.
_WRONG_SIGN = 1e-9  # A multiplier that moves no reduced cost by this share is zero.
_ROUND_OFF = 1e-13


class Face:
    """The conditions of optimality with the variables and rows in `held` `[n + m]` at their bounds, factorised."""

    def __init__(self, instance: Instance, held: np.ndarray) -> None:
        (m, n), (first, second, values) = instance.shape, instance.hessian or ([], [], [])
        places = np.append(np.arange(n), n + instance.rows), np.append(np.arange(n), instance.columns)
        self.normals = sparse.csr_array((np.append(np.ones(n), instance.entries), places), (n + m, n))
        self.hessian = sparse.csr_array((values, (first, second)), (n, n))
        self._is_free = instance.lower[:n] < instance.upper[:n]
        slopes = (np.abs(instance.cost) + np.abs(self.hessian.diagonal()))[self._is_free]
        self.steepest = slopes.max(initial=0.0) or 1.0
        self.flattest = max(slopes.min(initial=self.steepest, where=slopes > 0), 1e-15 * self.steepest)
        self.hold(held)

    def hold(self, held: np.ndarray) -> None:
        self.held, active = held, self.normals[np.flatnonzero(held)]
        self._matrix = sparse.block_array([[self.hessian / self.flattest, active.T], [active, None]], format="csc")
        proximal = np.repeat([_PROXIMAL, -_PROXIMAL * self.flattest / self.steepest], active.shape[::-1])
        self._factors = splu(sparse.csc_array(self._matrix + sparse.diags_array(proximal)))

    def solve(self, forces: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The move `[n]` and the multipliers `[n + m]` with `H·move + Kᵀ·multipliers = forces`, `K·move = gaps`."""
        right, n = np.append(forces / self.flattest, gaps[self.held]), len(forces)
        solution = self._factors.solve(right)
        for _ in range(_REFINEMENTS):
            solution += self._factors.solve(right - self._matrix @ solution)
        multipliers = np.zeros(len(gaps))
        multipliers[self.held] = solution[n:] * self.flattest
        return solution[:n], multipliers


def polish(instance: Instance, answer: Answer) -> Answer | None:
    """From an interior point, the exact optimum by a primal active-set method, or None if that is not near."""
    lower, upper, n = instance.lower, instance.upper, len(answer.x)
    if not all(np.isfinite(part).all() for part in (instance.entries, instance.cost, answer.x)):
        return None
    try:
        face = Face(instance, (answer.stiffness > 1) | (lower == upper))
        x, levels = answer.x.copy(), face.normals @ answer.x
        is_upper = upper - levels < levels - lower
        forces = np.append(instance.cost + face.hessian @ x - face.normals[n:].T @ answer.duals, answer.duals)
        for _ in range(_CHANGES):
            forces = np.where(face.held, forces, 0.0)  # They are minus the multipliers.
            gaps = np.where(face.held, np.where(is_upper, upper, lower) - levels, 0.0)
            move, change = face.solve(face.normals.T @ forces - instance.cost - face.hessian @ x, gaps)
            speeds, round_off = face.normals @ move, _ROUND_OFF * (1 + abs(face.normals) @ np.abs(x))
            room = np.where(speeds > 0, upper - levels, levels - lower)
            blocks = np.flatnonzero(~face.held & (np.abs(speeds) > room + round_off))
            held = face.held.copy()
            if len(blocks):
                lengths = np.maximum(room[blocks], 0.0) / np.maximum(np.abs(speeds[blocks]), round_off[blocks])
                first = blocks[lengths.argmin()]
                x += min(lengths.min(), 1.0) * move
                held[first], is_upper[first] = True, speeds[first] > 0
            else:
                x, forces = x + move, forces - change
                wrong = _wrong_signs(face, instance, x, forces, is_upper)
                broken = ~held & (np.maximum(lower - levels - speeds, levels + speeds - upper) > round_off)
                if wrong.max(initial=0.0) <= _WRONG_SIGN and not broken.any():
                    x = np.where(held[:n], np.where(is_upper, upper, lower)[:n], np.clip(x, lower[:n], upper[:n]))
                    return Answer(OPTIMAL, x, forces[n:], np.where(held, np.inf, 0.0), answer.message)
                if broken.any():
                    held, is_upper = held | broken, np.where(broken, levels + speeds > upper, is_upper)
                else:
                    held[wrong.argmax()] = False
            levels = face.normals @ x
            face.hold(held)
    except RuntimeError:  # The factorisation met an exact zero.
        pass
    return None


def _wrong_signs(face: Face, instance: Instance, x: np.ndarray, forces: np.ndarray, is_upper: np.ndarray) -> np.ndarray:
    """`[n + m]`: how hard each held bound pulls where it can only push, as a share of a variable's terms."""
    magnitudes = abs(face.normals)
    terms = np.abs(instance.cost + face.hessian @ x) + magnitudes.T @ np.abs(forces) + face.flattest
    reach = (magnitudes @ sparse.diags_array(1 / terms)).max(axis=1).toarray().ravel()
    return np.where(face.held & (instance.lower < instance.upper), np.where(is_upper, forces, -forces) * reach, 0.0)
