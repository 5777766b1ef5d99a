"""Writes this folder's files. Run it with the source of commit 923b8a8 on the path, and never with a later one."""

from pathlib import Path

import torch
from torch import nn

from rulebound import logic


def models():
    """Each with inputs for it."""
    x, pixels = torch.randn(12, 4), torch.randint(256, (12, 1, 4, 5), dtype=torch.uint8)
    fitted = logic.ThermometerEncoder.fit(x, 3)
    shared = logic.ThermometerEncoder(thresholds=[60, 190])
    steps = [
        shared,
        logic.BitPlanes((1, 4, 5)),
        logic.ConvGateLayer(2, 3, depth=1, padding=1, init="gaussian"),
        logic.OrPool(2),
        nn.Flatten(),
        logic.OriginalParametrizationLayer(6, 12, "gaussian"),
        logic.GroupSum(2),
    ]
    return {
        "dense": (logic.LogicNet(4, [12, 8], 1, encoder=fitted, tau=0.25, bias=3, init="gaussian"), x),
        "conv": (logic.ConvLogicNet((1, 4, 5), [3], [9], 3, depth=2, encoder=shared, init="gaussian"), pixels),
        "sequential": (nn.Sequential(*steps), pixels),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, whole, plain = Path(__file__).parent, {}, {}
    for name, (model, x) in models().items():
        circuit = logic.to_circuit(model)
        circuit.save(folder / f"{name}.circuit")
        whole[name] = {"model": model, "circuit": circuit}
        plain[name] = {"state": model.state_dict(), "x": x, "soft": model(x).detach(), "hard": circuit.scores(x)}
    torch.save(whole, folder / "whole.pt")
    torch.save(plain, folder / "plain.pt")
