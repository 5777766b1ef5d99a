"""Terms as text, for printing and for messages."""

from collections.abc import Callable

from rulebound.modeling.terms import Atom, Symbol, Term

Namer = Callable[[Symbol], str]

_MAX_DEPTH = 6  # Deeper arguments print as "...": shared subterms would otherwise blow up the text.
_INFIX = {"mul": "*", "div": "/", "pow": "**"}


def own_name(symbol: Symbol) -> str:
    return symbol.name


def format_term(term: Term, name: Namer = own_name, depth: int = 0) -> str:
    """`term` in Python's notation, such as `2*y[0] - heat + 0.5`."""
    if depth > _MAX_DEPTH:
        return "..."
    parts = [
        (value, ("" if abs(value) == 1 else f"{abs(value):.10g}*") + _format_atom(atom, name, depth + 1))
        for atom, value in term.coefficients.items()
    ]
    if term.constant or not parts:
        parts.append((term.constant, f"{abs(term.constant):.10g}"))
    text = "".join(f" {'-' if value < 0 else '+'} {part}" for value, part in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _format_atom(atom: Atom, name: Namer, depth: int) -> str:
    if isinstance(atom, Symbol):
        return name(atom)
    args = [format_term(arg, name, depth) for arg in atom.args]
    if atom.op in _INFIX:
        return _INFIX[atom.op].join(map(_as_operand, args))
    if atom.op == "or_zero":
        return f"({args[0]})" if "/" in args[0] else args[0]
    if atom.op != "max":
        return f"{atom.op}({', '.join(args)})"
    total = atom.args[0] + atom.args[-1]
    is_abs = len(args) == 2 and total.is_constant and not total.constant
    return f"abs({args[0]})" if is_abs else f"maximum({', '.join(args)})"


def _as_operand(text: str) -> str:
    is_compound = text.startswith("-") or any(sign in text for sign in " */")
    return f"({text})" if is_compound else text


def shorten(text: str, width: int = 120) -> str:
    """`text`, with its middle left out if it is too long for a message."""
    return text if len(text) <= width else f"{text[: width * 2 // 3]} ... {text[-width // 3 :]}"
