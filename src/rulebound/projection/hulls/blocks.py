"""Split a model's rules into blocks, and list each block's disjuncts."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten
from rulebound.programs.components import connected
from rulebound.programs.tree import HUGE, Node
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.search.feasibility import Feasibility, RowSets

MAX_COMBINATIONS = 200_000  # In one block, before the empty ones are dropped.
MAX_LIFTED_ENTRIES = 2_000_000  # Over all copies of the rows.
_ALTERNATIVES = 'Use formulation="exact", which expands nothing, "cnf", or "partial_dnf" with a smaller num_dnf_rules.'


@dataclasses.dataclass(frozen=True)
class HullBlock:
    """The hull of `pieces`, each a tuple of rows that hold with the rows `always`. It involves only `outputs`."""

    rules: tuple[str, ...]
    outputs: tuple[int, ...]
    always: tuple[int, ...]
    pieces: tuple[tuple[int, ...], ...] = ()


def group_rules(model: NumericModel, options: Options) -> list[list[str]]:
    """The names of the rules that each block expands together."""
    listed = []
    for name in options.rule_ordering or ():  # The name of a list stands for its rules.
        members = [] if str(name) in model.rules else [rule for rule in model.rules if rule.startswith(f"{name}[")]
        listed += members or [name]
    for position, name in enumerate(listed):
        if not isinstance(name, str) or name not in model.rules:
            raise ModelError(
                f"rule_ordering has the unknown rule {name!r}; the rules are {shorten(', '.join(model.rules))}"
            )
        if name in listed[:position]:
            raise ModelError(f"rule_ordering repeats the rule {name!r}")
    names = list(dict.fromkeys([*listed, *model.rules]))
    together = len(names) if options.expands_all else options.num_dnf_rules or 0
    if together > len(names):
        raise ModelError(f"num_dnf_rules is {together}, but the model has only {len(names)} rules")
    alone = [[name] for name in names[together:]]
    return [names[:together], *alone] if together else alone


def combined(model: NumericModel, names: Sequence[str]) -> Node:
    return Node((), len(names), [model.rules[name] for name in names])


def format_count(count: float) -> str:
    return f"{count:,.0f}" if count < 10**15 else f"{'over' if count >= HUGE else 'about'} 1e{math.log10(count):.0f}"


def outline_blocks(model: NumericModel, options: Options) -> list[HullBlock]:
    """The blocks, without their pieces.

    The hull of a product is the product of the hulls, so a block leaves out the outputs that no row ties to its rules,
    and falls into independent parts; unless a regulariser counts the copies.
    """
    table, groups, always = model.table, group_rules(model, options), model.always.rows
    supports = [table.columns_of(row) for row in always]
    if options.regularises_copies:
        rows = tuple(row for row, support in zip(always, supports, strict=True) if support)
        return [HullBlock(tuple(names), tuple(range(model.num_outputs)), rows) for names in groups]
    islands = connected([*([output] for output in range(model.num_outputs)), *supports])
    island_of = {member: k for k, island in enumerate(islands) for member in island}

    @functools.cache
    def outputs_and_rows(chosen: frozenset[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        members = sorted(member for k in chosen for member in islands[k])
        outputs = tuple(member for member in members if member < model.num_outputs)
        return outputs, tuple(always[member - model.num_outputs] for member in members[len(outputs) :])

    blocks = []
    for names in groups:
        touched = [
            {island_of[output] for row in model.rules[name].all_rows() for output in table.columns_of(row)}
            for name in names
        ]
        for part in connected(touched):
            outputs, rows = outputs_and_rows(frozenset().union(*(touched[j] for j in part)))
            blocks.append(HullBlock(tuple(names[j] for j in part), outputs, rows))
    return blocks


def expand_blocks(model: NumericModel, options: Options, blocks: Sequence[HullBlock]) -> list[HullBlock]:
    """Give each block its pieces, leaving out those that are empty whatever the parameters are."""
    for names in group_rules(model, options):
        count, rows = combined(model, names).dnf_size()
        if count > MAX_COMBINATIONS or rows > 2 * MAX_LIFTED_ENTRIES:
            what = f'the rule "{names[0]}" has' if len(names) == 1 else f"these {len(names)} rules have"
            advice = _ALTERNATIVES if len(names) > 1 else 'Use formulation="exact", which expands nothing.'
            raise ModelError(
                f"{what} a DNF of {format_count(count)} combinations with {format_count(rows)} rows; the limits "
                f"are {MAX_COMBINATIONS:,} and {2 * MAX_LIFTED_ENTRIES:,}. {advice}"
            )
    if sum(len(block.outputs) + len(block.always) for block in blocks) > MAX_LIFTED_ENTRIES:
        raise ModelError(
            f"this hull needs more than {MAX_LIFTED_ENTRIES:,} coefficients, since each of {len(blocks):,} rules "
            f'copies up to {model.num_outputs:,} outputs. Use formulation="exact", which copies nothing.'
        )
    table, varying = model.table, set(model.table.varying_rows().tolist())
    feasibility = Feasibility(table, model.units, [row for row in model.always.rows if row not in varying])
    entries = functools.cache(lambda row: len(table.columns_of(row)) + 1)
    origin, features = np.zeros((1, model.num_outputs)), np.zeros((1, model.parameters.width))
    room = MAX_LIFTED_ENTRIES

    def survivors(pieces: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        fixed = [[row for row in piece if row not in varying] for piece in pieces] if varying else pieces
        return list(itertools.compress(pieces, feasibility.check(RowSets.of(fixed), origin, features)[0][0]))

    expanded = []
    for block in blocks:
        pieces: list[tuple[int, ...]] = [()]
        shared = len(block.outputs) + sum(map(entries, block.always))
        for name in block.rules:
            disjuncts = model.rules[name].disjuncts()
            pieces = survivors([piece + disjunct for piece in pieces for disjunct in disjuncts])
            if (needed := len(pieces) * shared + sum(map(entries, itertools.chain(*pieces)))) > room:
                raise ModelError(
                    f'this hull needs more than {MAX_LIFTED_ENTRIES:,} coefficients: at the rule "{name}", '
                    f"{len(pieces):,} combinations each copy {len(block.outputs):,} outputs. {_ALTERNATIVES}"
                )
        room -= needed
        expanded.append(dataclasses.replace(block, pieces=tuple(pieces)))
    return expanded
