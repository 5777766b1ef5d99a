"""A netlist as clauses. A *literal* here is the solver's: a variable's number, negated if it is inverted."""

import collections
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rulebound.logic.circuits.covers import cover
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.export.design import fold_constants

YES, NO = 1, -1  # The first variable is always true.
_CONFLICTS = 2000  # Between looks at the clock and at Ctrl-C: some hundredths of a second.


class OutOfTime(Exception):
    """The time limit passed before the solver had an answer."""


def _pysat() -> Any:
    try:
        import pysat.card
        import pysat.solvers
    except ImportError:
        raise ImportError('Proofs need python-sat. Install it with: pip install "rulebound[proofs]"') from None
    return pysat


class CircuitClauses:
    """Gates with constants folded and equal ones shared, and the solver that answers questions about them."""

    def __init__(self, deadline: float) -> None:
        self._pysat, self._deadline, self._variables = _pysat(), deadline, YES
        self._clauses: list[list[int]] = [[YES]]
        self._gates: dict[tuple[int, tuple[int, ...]], int] = {}

    def variable(self) -> int:
        self._variables += 1
        return self._variables

    def require(self, *literals: int) -> None:
        """At least one of them must hold."""
        self._clauses.append(list(literals))

    def gate(self, table: int, pins: Sequence[int]) -> int:
        if all(abs(pin) == YES for pin in pins):
            entry = sum(1 << place for place, pin in enumerate(pins) if pin == YES)
            return YES if table >> entry & 1 else NO
        table, used = fold_constants(table, tuple(int(pin == YES) if abs(pin) == YES else 2 for pin in pins))
        pins = tuple(pins[place] for place in used)
        if not pins:
            return YES if table else NO
        if len(pins) == 1:
            return pins[0] if table >> 1 else -pins[0]
        if (table, pins) not in self._gates:
            output = self._gates[table, pins] = self.variable()
            for result, part in ((output, table), (-output, ~table)):
                for cube in cover(part, len(pins)):
                    self.require(result, *(-value * pin for value, pin in zip(cube, pins, strict=True) if value))
        return self._gates[table, pins]

    def votes(self, netlist: Netlist, bits: Sequence[int]) -> list[list[int]]:
        """Each class's outputs, given the input bits."""
        nodes = [NO, *bits]
        gates = zip(netlist.operands.tolist(), netlist.arities.tolist(), netlist.gate_tables.tolist(), strict=True)
        for operands, arity, table in gates:
            self._check_time()
            nodes.append(self.gate(table, [nodes[node] for node in operands[:arity]]))
        rows = netlist.outputs.tolist()
        return [[-nodes[output >> 1] if output & 1 else nodes[output >> 1] for output in row] for row in rows]

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def _at_least(self, literals: Iterable[int], bound: int, top: int) -> tuple[list[list[int]], int] | None:
        """Clauses with new variables after `top`, and the last of those; or None if the bound is out of reach."""
        counts = collections.Counter(literals)
        bound -= counts.pop(YES, 0)
        # Of a literal and its inverse, exactly one is true.
        bound -= sum(min(count, counts[-literal]) for literal, count in counts.items() if literal > YES)
        free = [literal for literal, count in counts.items() if literal != NO for _ in range(count - counts[-literal])]
        if bound > len(free):
            return None
        if bound <= 0:
            return [], top
        card = self._pysat.card
        formula = card.CardEnc.atleast(free, bound, top, encoding=card.EncType.kmtotalizer)
        return formula.clauses, max(top, formula.nv)

    def solve(self, *sums: tuple[Sequence[int], int]) -> set[int] | None:
        """The true literals of a solution in which at least so many of each list are true, or None if there is none."""
        clauses, top = list(self._clauses), self._variables
        for literals, bound in sums:
            if (encoded := self._at_least(literals, bound, top)) is None:
                return None
            clauses += encoded[0]
            top = encoded[1]
        with self._pysat.solvers.Solver("cadical195", clauses) as solver:
            while True:
                self._check_time()
                solver.conf_budget(_CONFLICTS)
                if (is_solved := solver.solve_limited()) is not None:
                    return set(solver.get_model()) if is_solved else None
