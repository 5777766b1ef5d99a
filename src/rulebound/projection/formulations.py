"""What a model and its options come to: rules for the search, or a lifted program for the interior-point method."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from rulebound.errors import ModelError
from rulebound.programs.table import TableBuilder
from rulebound.programs.tree import Node
from rulebound.projection.audit import Audit
from rulebound.projection.convex import convex_route
from rulebound.projection.dense import dense_route
from rulebound.projection.discrete import discrete_route
from rulebound.projection.general import general_route
from rulebound.projection.hulls.blocks import HullBlock, expand_blocks, group_rules, outline_blocks
from rulebound.projection.hulls.direct import add_directly, copy_closed
from rulebound.projection.limits import limited_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.recovery import CheckedSearch
from rulebound.projection.routes import Route
from rulebound.projection.shortcuts import shortcut_route

_PRINTED_PIECES = 40


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProjectionProblem:
    """What a projection solves: a model and its options, and for a hull its blocks and how many facets each became."""

    model: NumericModel
    options: Options
    blocks: Sequence[HullBlock] = ()
    facets: Sequence[int | None] = ()

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        options, model = self.options, self.model
        terms = [
            (options.y_regularization, "|y|^2"),
            (options.ycopy_regularization, "sum |v[k]|^2"),
            (options.gamma_regularization, "sum gamma[k]^2"),
            (options.anchor_regularization, "sum |v[k] - gamma[k]*middle|^2"),
        ]
        distance = "|y - yhat|^2" if options.norm == "l2" else "|y - yhat|_1"
        yield f"projection with {options!r}"
        if model.statement.objective is None:
            yield " + ".join([f"minimise {distance}", *(f"{weight:g}*{term}" for weight, term in terms if weight)])
        yield repr(model)
        if self.blocks:
            yield "In each hull, y = sum v[k] and sum gamma[k] = 1, with gamma >= 0. The bounds, the constraints and"
            yield "disjunct k hold for v[k], with their right-hand sides times gamma[k]. Empty disjuncts are left out."
        if self.blocks and options.norm == "l1":
            yield "The distance is at least sum |v[k] - gamma[k]*yhat|, for each output and each hull."
        for block, facets in zip(self.blocks, self.facets, strict=True):
            method = "lifted" if facets is None else f"solved as {facets} rows on y"
            yield f"hull of {', '.join(block.rules)} ({len(block.pieces)} disjuncts, {method}):"
            for k, piece in enumerate(block.pieces[:_PRINTED_PIECES]):
                yield f"  {k}: {model.format(Node(piece))}"
            if len(block.pieces) > _PRINTED_PIECES:
                yield f"  and {len(block.pieces) - _PRINTED_PIECES} more"


def make_solver(model: NumericModel, options: Options) -> tuple[Route, ProjectionProblem]:
    for offer in (dense_route, shortcut_route, discrete_route, convex_route, general_route):
        if (route := offer(model, options)) is not None:
            return route, ProjectionProblem(model, options)
    if options.rule_ordering:
        group_rules(model, options)  # Wrong names are refused even where no hull is built.
    blocks = [] if options.searches else outline_blocks(model, options)
    if model.units.integer.any() and not options.searches:
        raise ModelError(
            f'a convex hull cannot keep outputs whole; use formulation="exact", not "{options.formulation}"'
        )
    # Where no two blocks meet, every vertex of the L1 program is a point of one disjunct, as with the DNF.
    if options.searches or (options.norm == "l1" and _are_disjoint(blocks)):
        return limited_search(model, options, Audit(model)), ProjectionProblem(model, options)
    return _hull_route(model, options, expand_blocks(model, options, blocks))


def _are_disjoint(blocks: Sequence[HullBlock]) -> bool:
    seen: set[int] = set()
    for block in blocks:
        if not seen.isdisjoint(block.outputs):
            return False
        seen.update(block.outputs)
    return True


def _hull_route(model: NumericModel, options: Options, blocks: Sequence[HullBlock]) -> tuple[Route, ProjectionProblem]:
    """The search, if every block can be written as rows on the outputs; otherwise the lifted program."""
    builder, varying = TableBuilder(), set(model.table.varying_rows().tolist())
    must_lift = options.regularises_copies or options.norm == "l1"
    direct = [None if must_lift and block.pieces else add_directly(model, block, varying, builder) for block in blocks]
    problem = ProjectionProblem(model, options, blocks, [None if rows is None else len(rows) for rows in direct])
    if lifted := [block for block, rows in zip(blocks, direct, strict=True) if rows is None]:
        from rulebound.projection.checked_hull import CheckedHull

        return CheckedHull(model, options, lifted, builder.build()), problem
    rows = [copy_closed(model.table, row, builder) for row in model.always.rows]
    table, own = builder.build(), [*itertools.chain(*filter(None, direct))]
    return CheckedSearch(model, table, Node([*rows, *own]), Audit(model, table, own)), problem
