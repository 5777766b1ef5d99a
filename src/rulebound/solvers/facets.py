"""The facets of the convex hull of several polytopes in a few dimensions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_DIMENSION = 5  # Vertices and facets multiply quickly beyond this.
_MAX_VERTICES = 400  # Of one polytope.
_MAX_POINTS, _MAX_FACETS = 20_000, 3_000
_MAX_LISTED = 10 * _MAX_POINTS  # Vertices of all pieces, before those that they share are merged.
_ON_PLANE = 1e-12  # Of a row's terms.
_FLAT = 1e-14  # A direction in which the points spread less than this share of their size is an equality,
_THIN = 1e-6  # and one in which they spread less than this is too thin for facets, as is a row this near zero.
_FAR = 1e3  # Points this many times their spread from zero give normals too rough to be told from the rows they repeat.
_DIGITS = 10  # Facets that agree to this many are the same.


class Halfspaces(NamedTuple):
    """`normals @ y <= limits`, with equality in the rows flagged by `is_equal`."""

    normals: np.ndarray
    limits: np.ndarray
    is_equal: np.ndarray


class _Polytope(NamedTuple):
    vertices: np.ndarray
    touches: np.ndarray  # [vertex, row], 0 or 1.


def hull_facets(
    lower: np.ndarray, upper: np.ndarray, rows: Halfspaces, pieces: Sequence[Sequence[int]]
) -> Halfspaces | None:
    """The hull of the pieces, each a finite box cut by some of `rows`; or None if it is too large or too finely cut.

    Pieces that start with the same rows share that work, if they are listed together.
    """
    reach = np.abs(rows.normals) @ np.maximum(np.abs(lower), np.abs(upper))
    if ((rows.limits != 0) & (np.abs(rows.limits) < _THIN * reach)).any():
        return None
    corners = np.unique(np.array(list(itertools.product(*zip(lower, upper, strict=True)))), axis=0)
    path = [_Polytope(corners, np.hstack([corners == lower, corners == upper]) * 1.0)]
    cuts: Sequence[int] = ()
    points, count = [], 0
    for piece in pieces:
        shared = _common_prefix(cuts, piece)
        path, cuts = path[: shared + 1], piece
        for row in piece[shared:]:
            path.append(_cut(path[-1], rows.normals[row], rows.limits[row], rows.is_equal[row]))
            if not 0 < len(path[-1].vertices) <= _MAX_VERTICES:
                return None
        points.append(path[-1].vertices)
        count += len(points[-1])
        if count > _MAX_LISTED:
            return None
    distinct = np.unique(np.concatenate(points), axis=0)
    return _facets_of(distinct) if len(distinct) <= _MAX_POINTS else None


def _common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    return next((k for k in range(length) if first[k] != second[k]), length)


def _cut(polytope: _Polytope, normal: np.ndarray, limit: float, is_equal: bool) -> _Polytope:
    """One step of the double description method: a new vertex wherever the plane crosses an edge."""
    vertices, touches = polytope
    height = vertices @ normal - limit
    height[np.abs(height) <= _ON_PLANE * (np.abs(vertices).max(0) @ np.abs(normal) + abs(limit))] = 0
    kept = height == 0 if is_equal else height <= 0
    if kept.all():
        return polytope
    below, above = np.flatnonzero(height < 0), np.flatnonzero(height > 0)
    first, second = np.nonzero(touches[below] @ touches[above].T >= vertices.shape[1] - 1)
    first, second = below[first], above[second]
    common = touches[first] * touches[second]
    is_edge = (touches @ common.T == common.sum(1)).sum(0) == 2  # No third vertex lies on all that the two share.
    first, second, common = first[is_edge], second[is_edge], common[is_edge]
    share = (height[first] / (height[first] - height[second]))[:, None]
    crossings = vertices[first] + share * (vertices[second] - vertices[first])
    on_plane = np.concatenate([height[kept] == 0, np.ones(len(common))])
    return _Polytope(
        np.vstack([vertices[kept], crossings]), np.column_stack([np.vstack([touches[kept], common]), on_plane])
    )


def _facets_of(points: np.ndarray) -> Halfspaces | None:
    from scipy.spatial import ConvexHull, QhullError

    center, spread, size = points.mean(0), np.ptp(points, axis=0), np.abs(points).max(0)
    spread = np.where(spread > _FLAT * size, spread, np.where(size > 0, size, 1.0))
    if (size > _FAR * spread).any():
        return None
    offsets = (points - center) / spread
    axes = np.linalg.svd(np.vstack([offsets, np.zeros((len(center), len(center)))]), full_matrices=False)[2]
    thickness = np.ptp(offsets @ axes.T, axis=0)
    is_flat = thickness <= _FLAT * max((size / spread).max(), 1.0)
    if (thickness[~is_flat] < _THIN).any():
        return None
    span = axes[~is_flat] if is_flat.any() else np.eye(len(center))
    if len(span) <= 1:
        sides = np.vstack([span, -span])
    else:
        try:
            equations = ConvexHull(offsets @ span.T).equations
        except QhullError:  # Nearly flat or nearly coplanar, beyond what Qhull can resolve.
            return None
        sides = equations[np.unique(equations.round(_DIGITS) + 0.0, axis=0, return_index=True)[1], :-1] @ span
    if len(sides) > _MAX_FACETS:
        return None
    normals = np.vstack([axes[is_flat], sides])
    normals = np.where(np.abs(normals) > _ON_PLANE, normals, 0.0) / spread
    normals /= np.abs(normals).max(1, keepdims=True)
    return Halfspaces(normals, (points @ normals.T).max(0), np.arange(len(normals)) < is_flat.sum())
