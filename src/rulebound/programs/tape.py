"""CasADi's scalar functions, run inside kernels: a small interpreter for their lists of instructions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import casadi
import numpy as np

from rulebound._runtime.jit import step
from rulebound.errors import ModelError

# What the modelling language's functions and their first two derivatives come to, the commonest first.
_NAMES = (
    "MUL ADD SUB INPUT OUTPUT CONST NEG SQ DIV TWICE INV POW SQRT EXP LOG SIN COS TAN TANH ASIN ACOS ATAN FMAX FABS"
)
_CODES = {getattr(casadi, f"OP_{name}"): code for code, name in enumerate(_NAMES.split())}
_MUL, _ADD, _SUB, _INPUT, _OUTPUT, _CONST, _NEG, _SQ, _DIV, _TWICE, _INV, _POW = range(12)
_SQRT, _EXP, _LOG, _SIN, _COS, _TAN, _TANH, _ASIN, _ACOS, _ATAN, _FMAX, _FABS, _SIGN = range(12, 25)
_CODES |= {casadi.OP_CONSTPOW: _POW, casadi.OP_SIGN: _SIGN}


class Call(NamedTuple):
    """One use of a function from a vector to a vector: it reads `source[gather]` and adds to `result[scatter]`."""

    function: Any
    gather: np.ndarray
    scatter: np.ndarray


class Tape(NamedTuple):
    """Calls of functions, each of which is stored once however often it is called."""

    code: np.ndarray  # [instructions, 4]: the operation, the register that it writes, and its two arguments.
    constants: np.ndarray
    calls: np.ndarray  # [calls, 4]: the first instruction, the end, and where its part of each list of places begins.
    gather: np.ndarray
    scatter: np.ndarray
    gather_factor: np.ndarray
    scatter_factor: np.ndarray
    registers: int

    def scaled(self, source: np.ndarray, result: np.ndarray) -> "Tape":
        """A tape that multiplies what it reads, and what it writes, by these factors."""
        return self._replace(gather_factor=source[self.gather], scatter_factor=result[self.scatter])


def record(calls: Sequence[Call]) -> Tape:
    code: list[tuple[int, int, int, int]] = []
    constants: list[float] = []
    spans: dict[int, tuple[int, int]] = {}
    listed, gathered, scattered = [], 0, 0
    for function, gather, scatter in calls:
        if id(function) not in spans:
            spans[id(function)] = len(code), len(code) + function.n_instructions()
            code += [_instruction(function, k, constants) for k in range(function.n_instructions())]
        listed.append((*spans[id(function)], gathered, scattered))
        gathered, scattered = gathered + len(gather), scattered + len(scatter)
    return Tape(
        code=np.array(code, np.int32),
        constants=np.array(constants, float),
        calls=np.array(listed, np.int64),
        gather=np.concatenate([call.gather for call in calls]).astype(np.int32),
        scatter=np.concatenate([call.scatter for call in calls]).astype(np.int32),
        gather_factor=np.ones(gathered),
        scatter_factor=np.ones(scattered),
        registers=max(1, *(call.function.sz_w() for call in calls)),
    )


def _instruction(function: Any, k: int, constants: list[float]) -> tuple[int, int, int, int]:
    if (operation := _CODES.get(function.instruction_id(k))) is None:
        raise ModelError(f'CasADi\'s operation {function.instruction_id(k)} is not known; try solver="ipopt"')
    written, read = function.instruction_output(k)[-1], function.instruction_input(k)
    if operation == _CONST:
        constants.append(function.instruction_constant(k))
        return operation, written, len(constants) - 1, 0
    return (operation, written, read[1], 0) if operation == _INPUT else (operation, written, read[0], read[-1])


@step
def _rare(operation: int, a: float, b: float) -> float:
    if operation == _POW:
        return np.power(a, b)
    if operation == _SQRT:
        return np.sqrt(a)
    if operation == _EXP:
        return np.exp(a)
    if operation == _LOG:
        return np.log(a)
    if operation == _SIN:
        return np.sin(a)
    if operation == _COS:
        return np.cos(a)
    if operation == _TAN:
        return np.tan(a)
    if operation == _TANH:
        return np.tanh(a)
    if operation == _ASIN:
        return np.arcsin(a)
    if operation == _ACOS:
        return np.arccos(a)
    if operation == _ATAN:
        return np.arctan(a)
    if operation == _FMAX:
        return max(a, b)
    return abs(a) if operation == _FABS else np.sign(a)


@step
def play(tape: Tape, source: np.ndarray, registers: np.ndarray, result: np.ndarray) -> None:
    """Overwrite `result` with the sum of the calls' outputs."""
    for i in range(len(result)):
        result[i] = 0.0
    for call in range(len(tape.calls)):
        gathered, scattered = tape.calls[call, 2], tape.calls[call, 3]
        for k in range(tape.calls[call, 0], tape.calls[call, 1]):
            operation, to, a, b = tape.code[k, 0], tape.code[k, 1], tape.code[k, 2], tape.code[k, 3]
            if operation == _MUL:
                registers[to] = registers[a] * registers[b]
            elif operation == _ADD:
                registers[to] = registers[a] + registers[b]
            elif operation == _SUB:
                registers[to] = registers[a] - registers[b]
            elif operation == _INPUT:
                registers[to] = source[tape.gather[gathered + a]] * tape.gather_factor[gathered + a]
            elif operation == _OUTPUT:
                result[tape.scatter[scattered + to]] += registers[a] * tape.scatter_factor[scattered + to]
            elif operation == _CONST:
                registers[to] = tape.constants[a]
            elif operation == _NEG:
                registers[to] = -registers[a]
            elif operation == _SQ:
                registers[to] = registers[a] * registers[a]
            elif operation == _DIV:
                registers[to] = registers[a] / registers[b]
            elif operation == _TWICE:
                registers[to] = 2 * registers[a]
            elif operation == _INV:
                registers[to] = 1 / registers[a]
            else:
                registers[to] = _rare(operation, registers[a], registers[b])
