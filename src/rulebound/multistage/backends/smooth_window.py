"""A window of smooth stages as one `Nlp`, with the states chained and the targets penalised."""

import numpy as np

from rulebound.multistage.backends.smooth_scales import find_scales, pushed_inside
from rulebound.multistage.backends.smooth_stage import with_cones
from rulebound.multistage.backends.window import Inputs, Window
from rulebound.solvers.barrier.nlp import Nlp, Placed

# The objective is scaled so that the cost's slope is the first, unless that would put a penalty's above the second.
_SLOPES = 10.0, 1e4


class SmoothWindow:
    """The incoming state, the targets and the uncertainties are given variables of `nlp`.

    Attributes:
        columns, rows: for each stage, the places of its `SmoothForm`'s.
        outgoing, targets: `[k, n]`, places of variables.
        scales: for each stage, the units of its columns and the factors on its rows. Targets are in `state_units`.
    """

    def __init__(self, window: Window) -> None:
        self.forms = [with_cones(form) for form in window.forms]
        n, first = self.forms[0].state_size, {form: j for j, form in reversed(list(enumerate(self.forms)))}
        samples = {form: window.nominal.uncertainty[0, j] for form, j in first.items()}
        scales = find_scales(samples, window.nominal.incoming[0])
        prices = {form: (window.penalty * form.steered, window.penalty_l2 * form.steered) for form in first}
        blocks = {form: form.block(scales[form].units, scales[form].factors, *prices[form]) for form in first}
        self.state_units = unit = scales[self.forms[0]].units[:n]
        steepest = max(scale.slope for scale in scales.values())
        penalty = np.max([linear * unit + quadratic * unit**2 for linear, quadratic in prices.values()], initial=0.0)
        scale = _SLOPES[0] / (max(steepest, penalty * _SLOPES[0] / _SLOPES[1]) if steepest else penalty or 1.0)
        weights = scale * window.discount ** np.arange(len(self.forms))
        self.scales = [scales[form] for form in self.forms]

        parts: list[Placed] = []
        domains, floors, cones = [np.zeros((3, n))], [], []
        width, height, incoming = n, 0, np.arange(n)
        for j, form in enumerate(self.forms):
            priced = np.count_nonzero(prices[form][0])
            misses = np.repeat([[0.0], [np.inf], [0.0]], 2 * priced, axis=1)
            domains.append(np.hstack([scales[form].domains[:, n:], misses, np.zeros((3, n + len(form.parameters)))]))
            floors.append([0.0 if row.sense == "==" else -np.inf for row in form.rows] + [0.0] * priced)
            variables = np.append(incoming, width + np.arange(domains[-1].shape[1]))
            parts.append(Placed(blocks[form], variables, height + np.arange(len(floors[-1])), 2 * j + np.arange(2)))
            cones += [(height + row, variables[members]) for row, members in form.cones]
            width, height, incoming = width + len(variables) - n, height + len(floors[-1]), variables[n : 2 * n]
        lower, upper, start = np.hstack(domains)
        self.nlp = Nlp(parts, np.concatenate([lower, *floors]), np.append(upper, np.zeros(height)), cones)
        self.columns = [part.variables[: len(form.columns)] for part, form in zip(parts, self.forms, strict=True)]
        self.rows = [part.rows[: len(form.rows)] for part, form in zip(parts, self.forms, strict=True)]
        self.outgoing = np.array([columns[n : 2 * n] for columns in self.columns])
        self.targets = np.array([part.variables[part.block.varying - n : part.block.varying] for part in parts])
        self._uncertainty = np.array([part.variables[part.block.varying :] for part in parts])
        self._start = np.concatenate([start, np.zeros(height), np.repeat(weights, 2)])
        self._carried = np.nonzero(np.isnan(start[self.outgoing]))

    def starts(self, inputs: Inputs) -> np.ndarray:
        """The points `[B, …]` from which solves start."""
        points = np.tile(self._start, (len(inputs.incoming), 1))
        points[:, : inputs.incoming.shape[1]] = inputs.incoming / self.state_units
        points[:, self.outgoing[self._carried]] = points[:, self._carried[1]]
        points[:, self.targets], points[:, self._uncertainty] = inputs.targets / self.state_units, inputs.uncertainty
        return points

    def inside(self, point: np.ndarray) -> np.ndarray:
        """`point` as solvers first evaluate it: a little inside its bounds."""
        n = self.nlp.shape[1]
        lower, upper = self.nlp.lower[:n], self.nlp.upper[:n]
        return np.append(np.where(lower < upper, pushed_inside(point[:n], lower, upper), point[:n]), point[n:])
