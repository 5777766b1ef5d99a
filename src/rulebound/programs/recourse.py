"""Programs whose cost includes a convex function of their outgoing state, as the stages of a decomposition do.

Such a program's first `n` columns are the incoming state, the next `n` the outgoing one, and the last is θ, which is at
least the function. Solvers are given it scaled; tasks, cuts and answers are in the user's units.
"""

from typing import NamedTuple

import numpy as np

from rulebound.programs.program import Program

DEPTH = 1000  # How many radii θ may fall, so that the outgoing state is what usually meets its limit first.


class Recourse(NamedTuple):
    """A scaled program, and the units `[n + 1]` of its states and of both θ and the cost."""

    program: Program
    units: np.ndarray


class Functions(NamedTuple):
    """`F` convex functions, each at least its floor and its cuts.

    Cut `k` of function `f` says `table[f, :n, k] · x + table[f, n, k] <= table[f, n + 1, k] · θ`. The weight on θ is 1,
    or 0 in a feasibility cut.
    """

    table: np.ndarray  # [F, n + 2, capacity]
    sizes: np.ndarray  # [F]
    floors: np.ndarray  # [F]


class Tasks(NamedTuple):
    """`B` programs to solve."""

    parameters: np.ndarray  # [B, p]
    function: np.ndarray  # [B]
    lower: np.ndarray  # [B, n], bounds on the incoming state, which are equal where it is given.
    upper: np.ndarray  # [B, n]
    rewards: np.ndarray  # [B, n], taken off the cost for each unit of incoming state; or [0, n].
    whole: bool  # Whether integers count.
    radius: float  # In scaled units, it stands in for infinite bounds on the outgoing state and θ. It may be infinite.

    @staticmethod
    def at(parameters: np.ndarray, function: np.ndarray, states: np.ndarray, whole: bool = False) -> "Tasks":
        """Tasks whose incoming states are given."""
        return Tasks(parameters, function, states, states, states[:0], whole, np.inf)

    @staticmethod
    def within(parameters: np.ndarray, function: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> "Tasks":
        """Tasks that all choose their incoming states from one box."""
        tasks = Tasks.at(parameters, function, np.tile(lower, (len(function), 1)))
        return tasks._replace(upper=np.tile(upper, (len(function), 1)))

    def take(self, places: np.ndarray) -> "Tasks":
        rewards = self.rewards[places] if len(self.rewards) else self.rewards
        parameters, function, lower, upper = (field[places] for field in self[:4])
        return Tasks(parameters, function, lower, upper, rewards, self.whole, self.radius)


class Answers(NamedTuple):
    """What `Tasks` gave. Rows whose status is not OPTIMAL have no meaning."""

    status: np.ndarray  # [B]
    value: np.ndarray  # [B], at most the optimum.
    slopes: np.ndarray  # [B, n], a subgradient of the optimum in the incoming state, unless integers count.
    incoming: np.ndarray  # [B, n]
    outgoing: np.ndarray  # [B, n]

    @staticmethod
    def zeros(count: int, n: int) -> "Answers":
        return Answers(np.zeros(count, np.int64), np.zeros(count), *np.zeros((3, count, n)))

    def put(self, places: np.ndarray, other: "Answers") -> None:
        for field, new in zip(self, other, strict=True):
            field[places] = new
