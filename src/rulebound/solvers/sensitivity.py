"""How the solutions of a program respond to its data, whichever solver found them."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.program import Instance, Program
from rulebound.solvers.faces import Face
from rulebound.solvers.task import Task

_MOST_DENSE, _AT_ONCE = 20_000, 128  # Numbers in one sample's dense matrix, and samples in one solve.
_ROUGH, _ROUND_OFF = 1e-10, 1e-15  # A residual, as shares of the cotangent and of the cost.
_FIRMEST = 1e30  # An infinite stiffness marks a given variable or an equality to the barrier method's system.
# Its regularisation would swamp a flatter objective, or the rows beside a steeper one, so that is multiplied.
_FLATTEST, _STEEPEST, _MOST_STEEPENING = 1e-4, 1e4, 1e16


def pull_back(
    task: Task, theta: np.ndarray, x: np.ndarray, duals: np.ndarray, stiffness: np.ndarray, cotangent: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `cotangent · x` in the bounds `[B, n + m]` and in the cost `[B, n]`, and which may be rough."""
    if task.program.smooth is not None:
        nlp = task.nlp
        firm = np.where(nlp.lower < nlp.upper, np.clip(stiffness, 1 / _FIRMEST, _FIRMEST), np.inf)
        points = nlp.points(x, duals)
        least = np.nan_to_num(nlp.least_curvature(points), posinf=1.0)[:, None]
        factors = np.minimum(np.clip(least, _FLATTEST, _STEEPEST) / least, _MOST_STEEPENING)
        points[:, x.shape[1] :] *= factors
        bounds, cost, _, is_rough = task.batch_nlp.pull_back(points, firm * factors, cotangent)
        return bounds, cost * factors, is_rough
    bounds, cost = np.zeros(stiffness.shape), np.zeros(x.shape)
    is_done, is_rough = np.zeros(len(x), bool), np.full(len(x), bool(task.program.cones))
    if not task.program.is_curved and x.shape[1] * len(task.program.lower) <= _MOST_DENSE:
        is_done = (np.isinf(stiffness).sum(axis=1) == x.shape[1]) & ((stiffness > 1).sum(axis=1) == x.shape[1])
        for own in np.array_split(np.flatnonzero(is_done), 1 + len(x) // _AT_ONCE):
            bounds[own] = _pull_back_at_vertices(task.program, theta[own], stiffness[own] > 1, cotangent[own])
    for b in np.flatnonzero(~is_done):
        held = stiffness[b] > 1
        instance = task.instance(theta[b], x[b], duals[b])
        if instance.hessian is None and np.isinf(stiffness[b, held]).all() and held.sum() == x.shape[1]:
            bounds[b] = pull_back_to_bounds(instance, ~held, cotangent[b])
        else:
            face = Face(instance, held)
            response, bounds[b] = face.solve(cotangent[b], np.zeros(len(held)))
            if instance.hessian is not None:
                left = cotangent[b] + instance.cost - face.reduced_costs(response, -bounds[b])
                sizes = np.abs(cotangent[b]).max() * _ROUGH + np.abs(instance.cost) * _ROUND_OFF
                cost[b], is_rough[b] = -response, is_rough[b] or (np.abs(left) > sizes).any()
    return bounds, cost, is_rough


def _pull_back_at_vertices(program: Program, theta: np.ndarray, held: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    """`pull_back_to_bounds` for a batch of a small program, in one dense solve. Each sample holds `n` bounds."""
    (m, n), bounds = program.shape, np.zeros(held.shape)
    normals = np.zeros((len(theta) if len(program.entries.index) else min(len(theta), 1), n + m, n))
    normals[:, np.arange(n), np.arange(n)] = 1.0
    normals[:, n + program.rows, program.columns] = program.entries.at(theta[: len(normals)])
    active = np.broadcast_to(normals, (len(theta), n + m, n))[held].reshape(len(theta), n, n)
    bounds[held] = np.linalg.solve(active.transpose(0, 2, 1), cotangent[:, :, None]).ravel()
    return bounds


def pull_back_to_bounds(program: Instance, basic: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    """The gradient `[n + m]` of `cotangent · x` in a shift of both bounds of each variable and row.

    `basic` `[n + m]` marks the basis. The other variables and rows rest on bounds, and together they fix `x`.
    """
    m, n = program.shape
    free, active, forces = basic[:n], ~basic[n:], np.zeros(m)
    if free.any():
        inside = free[program.columns] & active[program.rows]
        places = (free.cumsum() - 1)[program.columns[inside]], (active.cumsum() - 1)[program.rows[inside]]
        transposed = sparse.csc_array((program.entries[inside], places), (free.sum(), active.sum()))
        forces[active] = splu(transposed, relax=1, panel_size=1).solve(cotangent[free])  # Nearly triangular.
    return np.concatenate([cotangent - np.bincount(program.columns, program.entries * forces[program.rows], n), forces])
