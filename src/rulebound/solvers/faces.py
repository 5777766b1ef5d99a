"""Exact linear algebra on a face of a quadratic program: polishing an interior point, and its sensitivity."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.program import NO_HESSIAN, Answer, Instance
from rulebound.programs.status import OPTIMAL

_PROXIMAL = 1e-11  # Beside the flattest slope. It keeps the system regular, and refinement removes its bias.
_REFINEMENTS = 6
_CHANGES = 100  # Of the face, in one polish.
_WRONG_SIGN = 1e-9  # A dual that moves no reduced cost by this share is zero.
_ROUND_OFF = 1e-13  # Of a row's terms.
_FLATTEST = 1e-15  # Beside the steepest slope, a smaller one is round-off.


class Face:
    """The conditions of optimality with the variables and rows in `held` `[n + m]` at their bounds, factorised.

    `K` is the matrix of all bounds' normals: the identity on top of the rows.
    """

    def __init__(self, instance: Instance, held: np.ndarray) -> None:
        self._size, n = len(instance.lower), len(instance.cost)
        self._places = np.append(np.arange(n), n + instance.rows)
        self._columns = np.append(np.arange(n), instance.columns)
        self._entries = np.append(np.ones(n), instance.entries)
        self._hessian = first, second, values = instance.hessian or NO_HESSIAN
        self._cost, curvature = instance.cost, np.bincount(first, values * (first == second), n)
        slopes = (np.abs(instance.cost) + np.abs(curvature))[instance.lower[:n] < instance.upper[:n]]
        self._steepest = slopes.max(initial=0.0) or 1.0
        self._flattest = max(slopes.min(initial=self._steepest, where=slopes > 0), _FLATTEST * self._steepest)
        self.hold(held)

    def hold(self, held: np.ndarray) -> None:
        (first, second, values), n, used = self._hessian, len(self._cost), held[self._places]
        rows, columns, entries = n + (held.cumsum() - 1)[self._places[used]], self._columns[used], self._entries[used]
        self.held, diagonal = held, np.arange(n + held.sum())
        self._proximal = np.where(diagonal < n, _PROXIMAL, -_PROXIMAL * self._flattest / self._steepest)
        places = np.concatenate([first, rows, columns, diagonal]), np.concatenate([second, columns, rows, diagonal])
        data = np.concatenate([values / self._flattest, entries, entries, self._proximal])
        self._matrix = sparse.csc_array((data, places), (len(diagonal), len(diagonal)))
        self._factors = splu(self._matrix)

    def solve(self, forces: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The move `[n]` and the multipliers `[n + m]` with `H·move + Kᵀ·multipliers = forces`, `K·move = gaps`."""
        right, n = np.append(forces / self._flattest, gaps[self.held]), len(forces)
        solution = self._factors.solve(right)
        for _ in range(_REFINEMENTS):
            solution += self._factors.solve(right - self._matrix @ solution + self._proximal * solution)
        multipliers = np.zeros(len(gaps))
        multipliers[self.held] = solution[n:] * self._flattest
        return solution[:n], multipliers

    def levels(self, x: np.ndarray) -> np.ndarray:
        """`K·x`."""
        return np.bincount(self._places, self._entries * x[self._columns], self._size)

    def round_off(self, x: np.ndarray) -> np.ndarray:
        return _ROUND_OFF * (1 + np.bincount(self._places, np.abs(self._entries * x[self._columns]), self._size))

    def gradient(self, x: np.ndarray) -> np.ndarray:
        first, second, values = self._hessian
        return self._cost + np.bincount(first, values * x[second], len(x))

    def reduced_costs(self, x: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """The gradient less `Kᵀ·duals`."""
        return self.gradient(x) - np.bincount(self._columns, self._entries * duals[self._places], len(x))

    def influence(self, x: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """`[n + m]`: each dual's largest share in the terms of a reduced cost."""
        parts, result = np.abs(self._entries * duals[self._places]), np.zeros(self._size)
        terms = np.abs(self.gradient(x)) + np.bincount(self._columns, parts, len(x)) + self._flattest
        np.maximum.at(result, self._places, parts / terms[self._columns])
        return result


def polish(instance: Instance, answer: Answer) -> Answer | None:
    """From an interior point, the exact optimum by a primal active-set method, or None if that is not near."""
    if not all(np.isfinite(part).all() for part in (instance.entries, instance.cost, answer.x)):
        return None
    try:
        return _walk_faces(instance, answer)
    except RuntimeError:  # The factorisation met an exact zero.
        return None


def _walk_faces(instance: Instance, answer: Answer) -> Answer | None:
    lower, upper, x, n = instance.lower, instance.upper, answer.x.copy(), len(answer.x)
    face = Face(instance, (answer.stiffness > 1) | (lower == upper))
    duals = np.append(np.zeros(n), answer.duals)
    duals[:n] = face.reduced_costs(x, duals)
    is_upper = upper - face.levels(x) < face.levels(x) - lower
    for _ in range(_CHANGES):
        held, levels, round_off = face.held.copy(), face.levels(x), face.round_off(x)
        duals[~held] = 0.0
        bounds = np.where(is_upper, upper, lower)
        move, change = face.solve(-face.reduced_costs(x, duals), np.where(held, bounds - levels, 0.0))
        speeds = face.levels(move)
        room = np.where(speeds > 0, upper - levels, levels - lower)
        blocks = np.flatnonzero(~held & (np.abs(speeds) > room + round_off))
        if len(blocks):
            lengths = np.maximum(room[blocks], 0.0) / np.maximum(np.abs(speeds[blocks]), round_off[blocks])
            first = blocks[lengths.argmin()]
            x += min(lengths.min(), 1.0) * move
            held[first], is_upper[first] = True, speeds[first] > 0
        else:
            x, duals, levels = x + move, duals - change, levels + speeds
            pulls = (lower < upper) & (is_upper == (duals > 0))  # A bound can only push.
            wrong = face.influence(x, duals) * pulls
            broken = np.maximum(lower - levels, levels - upper) > round_off
            if (broken & ~held).any():
                held, is_upper = held | broken, np.where(broken & ~held, levels > upper, is_upper)
            elif wrong.max(initial=0.0) > _WRONG_SIGN:
                held[wrong.argmax()] = False
            else:
                x = np.where(held[:n], bounds[:n], np.clip(x, lower[:n], upper[:n]))
                return Answer(OPTIMAL, x, duals[n:], np.where(held, np.inf, 0.0), answer.message)
        face.hold(held)
    return None
