"""Checkpoints and controller states: dictionaries that say what they belong to, and show when they are damaged."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.files import write_file
from rulebound.errors import ModelError
from rulebound.modeling.formulas import format_formula
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.model.arguments import describe
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.policies.policy import unwrapped
from rulebound.multistage.problem import Problem

VERSION = 2  # Version 1 has no owner and no checksum.

# What a stored thing belongs to, by the name of each aspect. Messages show a text, but not a list of digests.
Owner = dict[str, str | list[str]]


def save(content: Any, path: Path) -> None:
    """`torch.save`, such that a crash leaves the earlier file whole."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_file(path, buffer.getvalue())


def sealed(kind: str, owner: Owner, content: dict[str, Any]) -> dict[str, Any]:
    whole = {"kind": kind, "version": VERSION, "owner": owner, **content}
    return whole | {"checksum": _checksum(whole)}


def check_seal(content: Any, kind: str, source: object) -> None:
    """Refuse what is not a `kind` of a format that this release reads, or has changed since it was sealed."""
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ModelError(f"{source} is not a {kind}")
    if content.get("version") not in (1, VERSION):
        raise ModelError(f"{source} has format {content.get('version')}, and this release reads {VERSION}; upgrade")
    if content["version"] > 1 or "checksum" in content:
        rest = {key: value for key, value in content.items() if key != "checksum"}
        if content.get("checksum") != _checksum(rest):
            raise ModelError(f"{source} is damaged: its checksum is wrong. Use an earlier copy.")


def differences(stored: Owner, own: Owner) -> str:
    """In words, how the aspects that both know differ; empty if they do not."""
    found = []
    for aspect, value in own.items():
        if (other := stored.get(aspect, value)) == value:
            continue
        if isinstance(value, str):
            found.append(f"{aspect}: {shorten(str(other), 80)} there, {shorten(value, 80)} here")
        elif len(other) == len(value) > 1:
            stage = next(t for t, there in enumerate(other) if there != value[t])
            found.append(f"{aspect}: another in stage {stage}")
        elif len(other) == len(value):
            found.append(f"{aspect}: another there")
    return "; ".join(found)


def problem_owner(problem: Problem) -> Owner:
    """The stages of a problem. Numbers count to ten digits, so that another machine's rounding changes nothing."""
    digests = {form: _form_digests(form) for form in set(problem.forms)}
    costs, constraints, variables = map(list, zip(*(digests[form] for form in problem.forms), strict=True))
    return {
        "the number of stages": str(problem.horizon),
        "the states": describe(problem.state_shapes),
        "the uncertainties": describe(problem.uncertainty_shapes),
        "the discount": f"{problem.discount:.10g}",
        "the cost": costs,
        "a constraint": constraints,
        "a variable or its bounds": variables,
    }


def policy_owner(policy: Any) -> Owner:
    if not isinstance(policy := unwrapped(policy), nn.Module):
        return {"the kind of policy": "a function"}
    return {"the kind of policy": " ".join(map(_module_text, policy.modules()))}


def _module_text(module: nn.Module) -> str:
    """Its class and, unless it has tensors to speak for it, its settings. A lazy one goes by what it will become."""
    name = (getattr(module, "cls_to_become", None) or type(module)).__name__
    settings = "" if module.state_dict() else module.extra_repr()
    return f"{name}({settings})" if settings else name


def check_weights(weights: Mapping[str, Any], policy: nn.Module, source: str, remedy: str) -> None:
    """Refuse, before anything is loaded, weights that do not fit."""
    own = policy.state_dict()
    for name in dict.fromkeys([*own, *weights]):
        if name in own and nn.parameter.is_lazy(own[name]):
            continue
        there, here = (list(getattr(each[name], "shape", ())) if name in each else "missing" for each in (weights, own))
        if there != here:
            raise ModelError(
                f"{source} holds another kind of policy: {name} is {there} there and {here} here; {remedy}"
            )


def numbers_text(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.10g}" for number in numbers)


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _form_digests(form: StageForm) -> tuple[str, str, str]:
    formulas = [format_formula(origin.formula) for origin in (*form.origins, *form.rules)]
    domains = map(numbers_text, (form.lower, form.upper, form.integer, form.steered))
    return digest([format_term(form.cost)]), digest(formulas), digest([*form.variables, *domains])


def _checksum(content: Any) -> str:
    total = hashlib.sha256()
    for part in _parts(content):
        total.update(part)
    return total.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    """The bytes of all tensors and plain values in `value`, on whichever device."""
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        flat = value.detach().cpu().to_dense().reshape(-1)
        if len(flat):
            yield flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield f"[{len(value)}".encode()
        for item in sorted(value.items(), key=lambda pair: repr(pair[0])) if isinstance(value, Mapping) else value:
            yield from _parts(item)
    elif value is None or isinstance(value, str | int | float):
        yield f"{value},".encode()
