"""The C header of an exported layer."""

import math

from rulebound._runtime.names import quoted
from rulebound.programs.status import Status
from rulebound.projection.numeric import NumericModel

_TEMPLATE = """\
/* The nearest point that obeys a model's rules. Written by rulebound for {triple}.
 * Link with the object file of this name, and with libm (-lm).
 *
 * The prediction and the output each have {macro}_OUTPUTS numbers{outputs}
 * {parameters}
 */
#ifndef {name}_RULEBOUND_H
#define {name}_RULEBOUND_H

#define {macro}_OUTPUTS {num_outputs}
#define {macro}_PARAMETERS {num_parameters}
#define {macro}_WORKSPACE_BYTES {workspace_bytes}

#ifndef RULEBOUND_OPTIMAL
{statuses}
#endif

#ifdef __cplusplus
extern "C" {{
#endif

/* Sets up a workspace of {macro}_WORKSPACE_BYTES, aligned to 64 bytes. Each thread needs its own.
 * It holds addresses, so after it is moved or copied it must be set up again. */
void {name}_init(void *workspace);

/* Returns a status. The output has passed the check if that is RULEBOUND_OPTIMAL or RULEBOUND_FEASIBLE,
 * and is otherwise NaN. It may be the same array as the prediction. */
int {name}_project(const double *prediction, const double *parameters, double *output, void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""
_MEANINGS = {
    Status.OPTIMAL: "The output obeys the model, and no such point is nearer.",
    Status.FEASIBLE: "The search met a limit. The output obeys the model, but a nearer point may exist.",
    Status.INFEASIBLE: "No point obeys the model.",
    Status.UNKNOWN: "The search met a limit, of work or of precision, with no point that it can vouch for.",
    Status.INVALID_INPUT: "An input is NaN, infinite or too large.",
}


def write_header(model: NumericModel, name: str, triple: str, workspace_bytes: int) -> str:
    outputs = "".join(f"\n *   [{k}] {quoted(label)}" for k, label in enumerate(model.names))
    return _TEMPLATE.format(
        name=name,
        macro=name.upper(),
        triple=triple,
        outputs=f":{outputs}" if model.statement.is_named else ".",
        parameters="\n * ".join(_parameter_lines(model, name.upper())),
        num_outputs=model.num_outputs,
        num_parameters=model.parameters.num_given,
        workspace_bytes=workspace_bytes,
        statuses="\n".join(f"#define RULEBOUND_{key.name} {key.value} /* {text} */" for key, text in _MEANINGS.items()),
    )


def _parameter_lines(model: NumericModel, macro: str) -> list[str]:
    if not model.parameters.shapes:
        return ["The model has no parameters, so that pointer may be null."]
    lines, start = [f"The {macro}_PARAMETERS parameters are in this order, with the last index running fastest:"], 0
    for name, shape in model.parameters.shapes.items():
        stop = start + math.prod(shape)
        place = f"[{start}] to [{stop - 1}]" if stop > start + 1 else f"[{start}]"
        ending = f", of shape {list(shape)}" if shape else ""
        lines.append(f"  {place} {quoted(name)}{ending}")
        start = stop
    return lines
