"""A linear stage with cuts, which may have integers and rules."""

import functools
from collections.abc import Mapping

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.form import size_of
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.backends.linear_stage import presolved
from rulebound.multistage.backends.rules import without_rules
from rulebound.multistage.bounds.forms import Box
from rulebound.multistage.bounds.pool import Pool
from rulebound.multistage.model.form import StageForm
from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.programs.recourse import Answers, Functions, Recourse, Tasks
from rulebound.programs.scaling import Scaling, find_scaling
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.solvers.libraries.cut_highs import CutHighs
from rulebound.solvers.simplex.cut_batch import CutSimplex, slot_count

_HUGE = 1e3  # Units of a state, from which on round-off in a cut matters.
_ROUND_OFF = 1e-12  # The share of its terms that the simplex's optimum may be off by.
MAX_ROWS = 400  # With its slots. Beyond that, HiGHS's sparse factors beat a dense inverse.


def shared_units(typical: Mapping[StageForm, np.ndarray]) -> np.ndarray:
    """`[n + 1]`: units of the states and of money that suit all forms, given some outcomes `[K, W]` of each."""
    n, prices = next(iter(typical)).state_size, []
    for form, outcomes in typical.items():
        if form.cost.degree:
            prices.append(_scaling(form, outcomes).objective if form.is_linear else size_of(form.cost, form.atom_sizes))
    sizes = np.log2([form.sizes[n : 2 * n] for form in typical]).mean(0)
    sizes[np.any([form.integer[n : 2 * n] for form in typical], 0)] = 0.0
    return np.exp2(np.append(sizes, np.log2([price for price in prices if price] or [1.0]).mean()).round())


def _scaling(form: StageForm, outcomes: np.ndarray, states: np.ndarray | None = None) -> Scaling:
    stage = presolved(form)
    sizes = np.array(stage.family.sizes)
    if states is not None:
        sizes[: 2 * len(states)] = np.tile(states, 2)
    return find_scaling(stage.family.at(np.abs(stage.parameters(outcomes)).mean(0)), sizes)


class LinearModel:
    """A stage as a scaled program in which θ costs `weight`. The incoming states in `whole` are integers."""

    def __init__(
        self,
        form: StageForm,
        typical: np.ndarray,
        weight: float,
        units: np.ndarray,
        whole: np.ndarray | None = None,
    ) -> None:
        self.stage, n = presolved(form), form.state_size
        program, columns = self.stage.family, self.stage.family.shape[1]
        own = _scaling(form, typical, units[:n]).units
        own[: 2 * n] = np.tile(units[:n], 2)  # Solvers convert states and cuts by these.
        integer = np.append(program.integer, False)
        integer[:n] = False if whole is None else whole
        places = np.delete(np.arange(len(program.lower) + 1), columns)
        program = Program(
            rows=program.rows,
            columns=program.columns,
            entries=program.entries,
            lower=np.insert(program.lower, columns, -np.inf),
            upper=np.insert(program.upper, columns, np.inf),
            shift=program.shift.scatter(places, len(places) + 1),
            cost=Affine.stack([program.cost, Affine.of([weight])]),
            integer=integer,
        ).scaled(np.insert(own, columns, units[n]), units[n])
        self.recourse = Recourse(program, units)
        offset = self.stage.offset
        self.offset = offset.base[0], np.bincount(offset.parameter, offset.slope, self.stage.width)

    def solver(self, library: str | None) -> "LinearSolver":
        return LinearSolver(self, library)


class LinearSolver:
    """The simplex method if the stage is small and `library` is not "highs", and HiGHS for all that it leaves."""

    def __init__(self, model: LinearModel, library: str | None) -> None:
        self._model, (program, units) = model, model.recourse
        small = program.shape[0] + slot_count(len(units) - 1) <= MAX_ROWS and library != "highs"
        self._first = CutSimplex(model.recourse) if small else self._highs
        self._integers = program.integer[len(units) - 1 : 2 * len(units) - 2]

    def settle(self, functions: Functions, tasks: Tasks) -> None:
        """Make later answers independent of one another. `tasks` are typical ones."""
        self._first.settle(functions, self._posed(tasks))

    def solve(self, functions: Functions, tasks: Tasks) -> Answers:
        """`tasks.parameters` are the form's."""
        tasks, (constant, slopes) = self._posed(tasks), self._model.offset
        answers = self._first.solve(functions, tasks)
        if answers.status.any() and len(doubtful := np.flatnonzero(answers.status == UNKNOWN)):
            answers.put(doubtful, self._highs.solve(functions, tasks.take(doubtful)))
        answers.value[:] += constant + tasks.parameters @ slopes
        self._allow_for_round_off(answers)
        if tasks.whole:
            answers.outgoing[:, self._integers] = answers.outgoing[:, self._integers].round()
        return answers

    def _allow_for_round_off(self, answers: Answers) -> None:
        """At a huge state, such as a bound that stands for infinity, round-off could lift a cut above the truth."""
        units = self._model.recourse.units
        reach = np.maximum(np.abs(answers.incoming), np.abs(answers.outgoing))
        if (reach > _HUGE * units[:-1]).any():
            terms = np.abs(answers.value) + (reach * (np.abs(answers.slopes) + units[-1] / units[:-1])).sum(1)
            answers.value[:] -= _ROUND_OFF * np.nan_to_num(terms, posinf=0.0)

    def _posed(self, tasks: Tasks) -> Tasks:
        return tasks._replace(parameters=np.ascontiguousarray(self._model.stage.parameters(tasks.parameters)))

    @functools.cached_property
    def _highs(self) -> CutHighs:
        return CutHighs(self._model.recourse)


class Rules:
    """A stage's rules as rows whose big-Ms hold for every incoming state in `box`, as a cut needs them to."""

    def __init__(self, form: StageForm, box: Box) -> None:
        n, self._box = form.state_size, box
        bounds = {"lower": np.append(box.lower, form.lower[n:]), "upper": np.append(box.upper, form.upper[n:])}
        self.form = without_rules(form.variant(**bounds))
        if self.form.endless:
            row = next(iter(self.form.endless))
            raise ModelError(
                f"cuts need the variables in the rule {self.form.origins[row]} to be bounded. Declare them with "
                "bounds that they never need to pass."
            )

    def complete(self, outcomes: np.ndarray) -> np.ndarray:
        """`outcomes` `[K, W]` followed by the parameters that the rules added."""
        relaxation, count = self.form.relaxation, len(outcomes)
        columns = [outcomes, np.zeros((count, len(self.form.thresholds)))]
        for meaning in self.form.given:
            probe = relaxation.variant(cost=-meaning)
            solver = LinearModel(probe, outcomes, 0.0, shared_units({probe: outcomes})).solver(None)
            tasks = Tasks.within(outcomes, np.zeros(count, np.int64), self._box.lower, self._box.upper)
            answers = solver.solve(Pool(1, relaxation.state_size, 0.0).functions, tasks)
            if not np.isin(answers.status, (OPTIMAL, INFEASIBLE)).all():
                raise ModelError(
                    f"cuts need a rule's term {shorten(format_term(meaning))} to have an upper bound at every incoming "
                    "state, and it has none. Declare the states with bounds that they never need to pass."
                )
            columns.append(np.where(answers.status == OPTIMAL, -answers.value, 0.0))
        return np.column_stack(columns)
