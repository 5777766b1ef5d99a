"""Group things that share variables."""

from collections import defaultdict
from collections.abc import Collection, Sequence


def connected(supports: Sequence[Collection[int]]) -> list[list[int]]:
    """The positions in `supports`, grouped so that no two groups share a variable. Empty supports form one group."""
    leader: dict[int, int] = {}

    def find(variable: int) -> int:
        while (above := leader.setdefault(variable, variable)) != variable:
            leader[variable] = leader[above]
            variable = above
        return variable

    for support in supports:
        heads = {find(variable) for variable in support}
        leader.update(dict.fromkeys(heads, min(heads, default=-1)))
    groups = defaultdict(list)
    for position, support in enumerate(supports):
        groups[find(min(support, default=-1))].append(position)
    return [group for _, group in sorted(groups.items())]
