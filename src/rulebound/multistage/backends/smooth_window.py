"""A window of smooth stages as one program, with the states chained and the targets penalised."""

import numpy as np

from rulebound.multistage.backends.smooth_stage import SmoothForm, with_cones
from rulebound.multistage.backends.window import Inputs, Window
from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.programs.smooth import CONIC, NONLINEAR, QUADRATIC, Functions, Placed, Smooth

_MET = 1e-9  # An interior point this close to its target, relative to its size, has met it.


class SmoothWindow:
    """The parameters of `program` are the incoming state, the targets, and each stage's own. Each is a given variable.

    Attributes:
        columns, rows: for each stage, the places of its `SmoothForm`'s.
        outgoing, targets: `[k, n]`, places of variables.
        weights: `[k]`, each stage's discount.
        is_uncertain: `[p]`, the parameters that are uncertainties.
    """

    def __init__(self, window: Window) -> None:
        self.forms = forms = [with_cones(form) for form in window.forms]
        n, self.weights = forms[0].state_size, window.discount ** np.arange(len(forms))
        prices = {form: (window.penalty * form.steered, window.penalty_l2 * form.steered) for form in forms}
        blocks = {form: form.block(*prices[form]) for form in prices}
        columns = {form: _variables(form, *prices[form]) for form in prices}
        rows = {form: _rows(form, prices[form][0]) for form in prices}

        parts: list[Placed] = []
        cones = []
        width, height, incoming = n, 0, np.arange(n)
        for j, form in enumerate(forms):
            variables = np.append(incoming, width + np.arange(columns[form].shape[1]))
            parts.append(Placed(blocks[form], variables, height + np.arange(rows[form].shape[1]), 2 * j + np.arange(2)))
            cones += [(height + row, variables[members]) for row, members in form.cones]
            width, height = width + len(variables) - n, height + rows[form].shape[1]
            incoming = variables[n : 2 * n]
        self.columns = [part.variables[: len(form.columns)] for part, form in zip(parts, forms, strict=True)]
        self.rows = [part.rows[: len(form.rows)] for part, form in zip(parts, forms, strict=True)]
        self.outgoing = np.array([columns[n : 2 * n] for columns in self.columns])
        self.targets = np.array([part.variables[part.block.varying - n : part.block.varying] for part in parts])
        given = np.concatenate([np.arange(n), self.targets.ravel(), *(p.variables[p.block.varying :] for p in parts)])
        own = [np.arange(len(form.parameters)) < len(form.parameters) - len(form.conditions) for form in forms]
        self.is_uncertain = np.concatenate([np.zeros(n + self.targets.size, bool), *own])

        entering = np.vstack([np.zeros((3, n)), forms[0].sizes[:n], np.zeros(n)])
        lower, upper, start, sizes, is_penalty = np.hstack([entering, *(columns[form] for form in forms)])
        floors, is_curved = np.hstack([rows[form] for form in forms])
        stages, carried = np.nonzero(np.isnan(start[self.outgoing]))  # These start from the incoming state.
        start[self.outgoing[stages, carried]] = 0.0
        self.program = Program(
            rows=np.zeros(0, np.int64),
            columns=np.zeros(0, np.int64),
            entries=Affine.of([]),
            lower=np.append(lower, floors),
            upper=np.append(upper, np.zeros(height)),
            shift=Affine(np.zeros(width + height), given, np.arange(len(given)), np.ones(len(given))),
            cost=Affine.of(np.zeros(width)),
            integer=np.zeros(width, bool),
            sizes=np.append(sizes, np.zeros(height)),
            smooth=Smooth(
                functions=Functions(parts, (height, width)),
                weights=np.repeat(self.weights, 2),
                start=Affine(start, self.outgoing[stages, carried], carried, np.ones(len(carried))),
                cones=cones,
                kind=_kind(forms),
                is_curved=is_curved > 0,
                is_penalty=is_penalty > 0,
                units=np.ones(width + height),
            ),
        )
        self._steered = np.array([form.steered for form in forms])
        self._sizes, self._bounds = sizes[self.outgoing], (lower[self.outgoing], upper[self.outgoing])

    def parameters(self, inputs: Inputs) -> np.ndarray:
        """`[B, p]`."""
        own = [form.features(inputs.uncertainty[:, j]) for j, form in enumerate(self.forms)]
        targets = inputs.targets.reshape(len(inputs.targets), self.targets.size)
        return np.concatenate([inputs.incoming, targets, *own], axis=1)

    def settle(self, x: np.ndarray) -> None:
        """Put each state that has met its target exactly on it."""
        states, targets = x[:, self.outgoing], x[:, self.targets]
        largest = np.abs(x[:, self.program.shift.index]).max(1, initial=0.0)[:, None, None]  # Of the sample's data.
        met = np.abs(states - targets) <= _MET * np.where(largest > 0, np.minimum(self._sizes, largest), self._sizes)
        x[:, self.outgoing] = np.clip(np.where(met & self._steered, targets, states), *self._bounds)

    def unsettle(self, x: np.ndarray, found: np.ndarray, samples: np.ndarray) -> None:
        """Give the `samples` their states as they were `found`, within the bounds."""
        x[np.ix_(samples, self.outgoing.ravel())] = np.clip(found[samples], *self._bounds).reshape(len(samples), -1)


def _kind(forms: list[SmoothForm]) -> str:
    if not all(form.is_conic for form in forms):
        return NONLINEAR
    return CONIC if any(form.cones for form in forms) else QUADRATIC


def _variables(form: SmoothForm, penalty: np.ndarray, penalty_l2: np.ndarray) -> np.ndarray:
    """`[5, …]`: the lower and upper bound, start and size of the block's own variables, and which have penalties."""
    n, states = form.state_size, form.sizes[form.state_size : 2 * form.state_size]
    is_penalty = np.append(penalty_l2 > 0, np.zeros(len(form.columns) - 2 * n))
    columns = np.vstack([form.lower[n:], form.upper[n:], form.start[n:], form.sizes[n:], is_penalty])
    misses = np.tile(states[penalty > 0], 2)
    given = np.append(states, np.ones(len(form.parameters)))
    return np.hstack(
        [
            columns,
            [0 * misses, np.inf * misses, 0 * misses, misses, misses > 0],
            [0 * given, 0 * given, 0 * given, given, 0 * given],
        ]
    )


def _rows(form: SmoothForm, penalty: np.ndarray) -> np.ndarray:
    """`[2, …]`: the lower bound of each of the block's rows, and whether it is curved."""
    own = [(0.0 if row.sense == "==" else -np.inf, row.term.degree > 1) for row in form.rows]
    return np.array(own + [(0.0, False)] * int(np.count_nonzero(penalty)), float).reshape(-1, 2).T
