"""The circuit while it is searched for: input bits, a layer of hidden nodes, and voters that each speak for a class.

A *signal* is the number of a candidate bit or, after those, of a hidden node.
"""

import numpy as np

from rulebound.logic.circuits.netlist import TRUE, Interface, Netlist, pack_tables
from rulebound.logic.circuits.simplify import simplify
from rulebound.logic.export.head import head_luts
from rulebound.logic.fitting.candidates import Candidates
from rulebound.logic.fitting.draw import Board
from rulebound.logic.fitting.rewire import ENTRIES
from rulebound.logic.sizes import MAX_INPUTS

VOTER_LUTS = 1.6  # Its own, and its share of the head.
_NEIGHBOURS = 6  # A new hidden node's spare inputs are at most so many cheap bits away from its first.


class LutModel:
    def __init__(self, candidates: Candidates, classes: int, scale: float) -> None:
        self.candidates, self.bits, self.scale = candidates, len(candidates.luts), scale
        self.hidden_pins, self.hidden_tables = np.empty((0, MAX_INPUTS), np.int64), np.empty((0, ENTRIES), np.float32)
        self.pins, self.tables = self.hidden_pins.copy(), self.hidden_tables.copy()
        self.groups = np.empty(0, np.int64)  # Ascending.
        self.usefulness, self.means = np.empty(0), np.empty(0)  # Of each voter: see `Sweep`. NaN for a new one.
        self.offsets = np.zeros(classes, np.float32)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.groups, minlength=len(self.offsets))

    def used_bits(self) -> np.ndarray:
        return np.union1d(self.pins[self.pins < self.bits], self.hidden_pins)

    def comparator_luts(self) -> int:
        return int(self.candidates.luts[self.used_bits()].sum())

    def luts(self) -> int:
        """The LUTs of comparators, hidden nodes, voters and head, before simplification."""
        votes = self._votes(1, -1)
        head = head_luts(np.where(votes < 0, TRUE, 2 * votes).tolist(), 0)
        return self.comparator_luts() + len(self.hidden_pins) + len(self.pins) + head

    def board(self, spare_bits: np.ndarray) -> tuple[Board, np.ndarray]:
        """The model in slots, with spare bits to choose from, and each slot's signal. It shares the voters' tables."""
        bits, hidden = np.union1d(self.used_bits(), spare_bits), len(self.hidden_pins)
        padding = -hidden % 32
        signals = np.append(self.bits + np.arange(hidden + padding), bits)
        slots = np.zeros(self.bits + hidden + padding, np.int32)
        slots[signals] = np.arange(len(signals))
        board = Board(
            features=self.candidates.features[bits],
            cuts=self.candidates.levels[bits],
            hidden_pins=np.pad(slots[self.hidden_pins], ((0, padding), (0, 0))),
            hidden_tables=np.pad(self.hidden_tables, ((0, padding), (0, 0))),
            pins=slots[self.pins],
            tables=self.tables,
            groups=self.groups,
            offsets=self.offsets,
            scale=self.scale,
        )
        return board, signals

    def read_back(self, board: Board, signals: np.ndarray) -> None:
        hidden = len(self.hidden_pins)
        self.pins = signals[board.pins]
        self.hidden_pins, self.hidden_tables = signals[board.hidden_pins[:hidden]], board.hidden_tables[:hidden]
        self._drop_unread_hidden()

    def _drop_unread_hidden(self) -> None:
        is_read = np.bincount(self.pins.ravel(), minlength=self.bits + len(self.hidden_pins))[self.bits :] > 0
        self.pins = np.append(np.arange(self.bits), self.bits + is_read.cumsum() - 1)[self.pins]
        self.hidden_pins, self.hidden_tables = self.hidden_pins[is_read], self.hidden_tables[is_read]

    def add_hidden(self, count: int, allowed: np.ndarray, rng: np.random.Generator) -> None:
        """Put nodes behind the bits that are read most. Each passes its bit on, so that nothing changes yet."""
        readers = np.bincount(self.pins[self.pins < self.bits], minlength=self.bits) * allowed
        bits = np.argsort(-readers - rng.random(self.bits))[: min(count, np.count_nonzero(readers))]
        cheap = np.flatnonzero(allowed & ((self.candidates.luts == 0) | (readers > 0)))
        steps = rng.integers(-_NEIGHBOURS, _NEIGHBOURS + 1, (len(bits), MAX_INPUTS))
        pins = cheap[np.clip(np.searchsorted(cheap, bits)[:, None] + steps, 0, len(cheap) - 1)]
        pins[:, 0] = bits
        signals = np.arange(self.bits + len(self.hidden_pins))
        signals[bits] = len(signals) + np.arange(len(bits))
        self.pins, self.hidden_pins = signals[self.pins], np.vstack([self.hidden_pins, pins])
        self.hidden_tables = np.vstack(
            [self.hidden_tables, np.tile(np.array([-0.5, 0.5], np.float32), (len(bits), ENTRIES // 2))]
        )

    def add_voters(self, groups: np.ndarray, rng: np.random.Generator) -> None:
        """One for each class in `groups`, with a table of 0, on random bits that cost nothing more."""
        cheap = np.union1d(np.flatnonzero(self.candidates.luts == 0), self.used_bits())
        cheap = cheap if len(cheap) else np.array([self.candidates.luts.argmin()])
        self.groups = np.append(self.groups, groups)
        self.pins = np.vstack([self.pins, rng.choice(cheap, (len(groups), MAX_INPUTS))])
        self.tables = np.vstack([self.tables, np.zeros((len(groups), ENTRIES), np.float32)])
        self.usefulness = np.append(self.usefulness, np.full(len(groups), np.nan))
        self.means = np.append(self.means, np.zeros(len(groups)))
        self._keep(np.argsort(self.groups, kind="stable"))

    def drop_voters(self, count: int) -> None:
        """The least useful ones, but each class's best last. Their mean votes go to the offsets."""
        order = np.argsort(-np.nan_to_num(self.usefulness, nan=-np.inf), kind="stable")
        is_best = np.zeros(len(order), np.bool_)
        is_best[np.unique(self.groups[order], return_index=True)[1]] = True
        kept, dropped = np.split(order[np.argsort(~is_best, kind="stable")], [max(len(order) - count, 0)])
        np.add.at(self.offsets, self.groups[dropped], self.means[dropped])
        self._keep(np.sort(kept))
        self._drop_unread_hidden()

    def _keep(self, voters: np.ndarray) -> None:
        self.groups, self.pins, self.tables = self.groups[voters], self.pins[voters], self.tables[voters]
        self.usefulness, self.means = self.usefulness[voters], self.means[voters]

    def _handicaps(self) -> np.ndarray:
        """What turns an offset into a constant count. The fractions make the first class win a tie, as circuits do."""
        return np.arange(len(self.offsets)) / len(self.offsets) - self.sizes / 2

    def constant_votes(self) -> np.ndarray:
        counts = self.offsets + self._handicaps()
        return np.rint(counts - counts.min()).astype(np.int64)

    def round_offsets(self) -> None:
        self.offsets[:] = self.constant_votes() - self._handicaps()

    def _votes(self, first_voter: int, one: int) -> np.ndarray:
        """`[classes, group size]`: the voters' nodes, then `one` for each constant vote, then zeros."""
        constants, sizes = self.constant_votes(), self.sizes
        place, starts = np.arange(max((sizes + constants).max(), 1)), sizes.cumsum() - sizes
        rest = np.where(place < (sizes + constants)[:, None], one, 0)
        return np.where(place < sizes[:, None], first_voter + starts[:, None] + place, rest)

    def netlist(self, interface: Interface) -> Netlist:
        thresholds = self.candidates.thresholds
        first_hidden = 1 + thresholds.size
        nodes = 1 + self.candidates.features * thresholds.shape[1] + self.candidates.levels
        nodes = np.append(nodes, first_hidden + np.arange(len(self.hidden_pins)))
        one = first_hidden + len(self.hidden_pins) + len(self.pins)  # A last gate that is always true.
        tables = pack_tables(np.vstack([self.hidden_tables, self.tables, np.ones((1, ENTRIES))]) > 0)
        operands = np.pad(nodes[np.vstack([self.hidden_pins, self.pins])], ((0, 1), (0, 0))).astype(np.int32)
        interface = interface._replace(levels=thresholds.shape[1], tau=1 / self.scale, domains=self.candidates.domains)
        return simplify(interface, thresholds, tables, operands, self._votes(one - len(self.pins), one))
