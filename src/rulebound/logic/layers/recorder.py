"""What a layer hardens itself into. A tensor of node numbers goes through the model in place of a sample."""

import numpy as np
import torch
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import pack_tables
from rulebound.logic.sizes import MAX_GATES

_OR = torch.tensor([False, True, True, True], device="cpu")


class Recorder:
    """Collects hardened gates. Nodes are float64, because `unfold` takes no integers; its padding is node 0."""

    def __init__(self, bits: int) -> None:
        self.nodes = 1 + bits
        self.scale: tuple[float, float] | None = None  # Tau and bias, once a head has grouped the nodes.
        self.tables = [np.empty(0, np.uint64)]
        self.operands = [np.empty((0, 2), np.int32)]

    def reserve(self, gates: int) -> None:
        if self.nodes + gates > MAX_GATES:
            raise ModelError(f"The circuit would have over {MAX_GATES:,} gates, the limit. Use a smaller network.")

    def gates(self, x: Tensor, table: Tensor, wiring: Tensor) -> Tensor:
        """`formula.gates` on node numbers."""
        nodes, entries = x.numpy().astype(np.int32), table.numpy()
        count = len(nodes) * len(entries)
        self.reserve(count)
        self.tables.append(np.tile(pack_tables(entries), len(nodes)))
        pins = wiring.numpy().T[::-1]  # A layer's first input is the highest bit of an entry's number.
        self.operands.append(np.stack([nodes.take(wires, 1).ravel() for wires in pins], 1))
        self.nodes += count
        return torch.from_numpy(np.arange(self.nodes - count, self.nodes, dtype=np.float64).reshape(len(nodes), -1))

    def recorded(self) -> tuple[np.ndarray, np.ndarray]:
        """All tables and operands. Narrow gates get node 0 for their missing operands."""
        width = max(part.shape[1] for part in self.operands)
        parts = [
            part if part.shape[1] == width else np.pad(part, ((0, 0), (0, width - part.shape[1])))
            for part in self.operands
        ]
        return np.concatenate(self.tables), np.ascontiguousarray(np.concatenate(parts))

    def pool(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        windows = x.unfold(-2, size[0], size[0]).unfold(-2, size[1], size[1])
        values = windows.reshape(-1, size[0] * size[1])
        while (count := values.shape[1]) > 1:
            pairs = torch.arange(count // 2 * 2).view(-1, 2)
            values = torch.cat([self.gates(values, _OR.expand(len(pairs), 4), pairs), values[:, count // 2 * 2 :]], 1)
        return values.reshape(windows.shape[:-2])
