"""The solvers of a layer's stage, which see the cuts of the layer after it."""

import functools
from typing import NamedTuple

import numpy as np

from rulebound.modeling.terms import Apply, atoms_of
from rulebound.multistage.bounds.curved import CurvedSolver
from rulebound.multistage.bounds.forms import Bits, Box, elastic
from rulebound.multistage.bounds.linear import LinearModel, LinearSolver
from rulebound.multistage.model.form import StageForm
from rulebound.programs.recourse import Answers, Functions, Tasks
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN

FIRST_RADIUS, LAST_RADIUS = 2.0**10, 2.0**40  # In scaled units, in which a state is typically one.
_PARTIAL = ("log", "sqrt", "div", "pow")  # Their slopes may be infinite where their domains end.
_SIMPLEX_ROUND_OFF, _INTERIOR_ROUND_OFF = 1e-10, 1e-6  # A change in the optimum by this share is no gain.


class Setting(NamedTuple):
    """What the stages of a problem share."""

    state: np.ndarray  # [n], the initial one.
    units: np.ndarray  # [n + 1], of the states and of money.
    bits: Bits
    discount: float
    library: str | None


class Models:
    """One form without rules, as each kind of solve needs it. Layers with the same form share these."""

    def __init__(self, form: StageForm, typical: np.ndarray, setting: Setting) -> None:
        self.form, self._typical, self.setting = form, typical, setting
        atoms = atoms_of([form.cost, *(row.term for row in form.rows)])
        self.has_poles = any(isinstance(atom, Apply) and atom.op in _PARTIAL and atom.degree > 2 for atom in atoms)
        self._models: dict[tuple[bool, bytes | None], LinearModel | CurvedSolver] = {}

    def get(self, distance: bool, whole: np.ndarray | None) -> LinearModel | CurvedSolver:
        """With `distance` the cost is that to feasibility. `whole` marks the integers of a free incoming state."""
        key = distance, None if whole is None else whole.tobytes()
        if key not in self._models:
            state, units, bits, discount, library = self.setting
            form = bits.form(elastic(self.form, 1 / units[:-1]) if distance else self.form)
            weight, money = (0.0, 1.0) if distance else (discount, units[-1])
            units = np.concatenate([units[:-1], np.ones(bits.count), [money]])
            if form.is_linear:
                self._models[key] = LinearModel(form, self._typical, weight, units, whole)
            else:
                self._models[key] = CurvedSolver(form, self._typical, state, weight, units, library)
        return self._models[key]


class StageSolver:
    """Solves a stage, or with `distance` finds how far it is from feasible. Its incoming states lie in `box`.

    The status FEASIBLE means that the cuts do not bound the cost yet: the outgoing state is then one far out, where
    the next cut is needed, and the value is no bound.
    """

    def __init__(self, models: Models, box: Box, *, distance: bool = False) -> None:
        self._models, self._distance = models, distance
        self.box, self.is_discrete = models.setting.bits.box(box), bool(models.form.integer.any())
        self.is_linear, self.setting = models.form.is_linear, models.setting

    @functools.cached_property
    def given(self) -> LinearSolver | CurvedSolver:
        """For a given incoming state."""
        return self._models.get(self._distance, None).solver(self._models.setting.library)

    @functools.cached_property
    def free(self) -> LinearSolver | CurvedSolver:
        """For an incoming state that is chosen too, and is integer wherever the stage before makes it so."""
        return self._models.get(self._distance, self.box.whole).solver(self._models.setting.library)

    def solve(self, functions: Functions, tasks: Tasks, radius: float = FIRST_RADIUS) -> Answers:
        solver = self.free if len(tasks.rewards) else self.given
        answers = solver.solve(functions, tasks)
        if not answers.status.any():
            return answers
        loose = np.flatnonzero((answers.status == UNBOUNDED) | (answers.status == UNKNOWN))
        money = 1.0 if self._distance else self._models.setting.units[-1]
        round_off = _SIMPLEX_ROUND_OFF if self.is_linear else _INTERIOR_ROUND_OFF
        has_point = np.zeros(len(loose), bool)
        while len(loose) and radius <= LAST_RADIUS:
            # The optimum is convex in the radius, so if doubling that gains nothing, no larger one would.
            near, far = (solver.solve(functions, tasks.take(loose)._replace(radius=r)) for r in (radius, 2 * radius))
            flat = near.value - far.value <= round_off * (np.abs(far.value) + money)
            far.status[(far.status == OPTIMAL) & ~(flat & (near.status == OPTIMAL))] = FEASIBLE
            better = ~has_point | (far.status == OPTIMAL)
            answers.put(loose[better], Answers(*(field[better] for field in far)))
            # A linear solver starts from a few of the cuts, and the others may bound the cost further out.
            further = (far.status == FEASIBLE) & (functions.sizes[tasks.function[loose]] > 0) & self.is_linear
            going = further | ((near.status == INFEASIBLE) & ~has_point)
            loose, has_point, radius = loose[going], (has_point | further)[going], radius * 64
        return answers
