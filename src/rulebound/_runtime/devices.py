"""Moving tensors between devices, of which `mps` has no float64."""

import torch
from torch import Tensor


def move(tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    """`tensor.to(device, dtype)`, with any conversion to or from float64 made on the side that is not `mps`.

    In one step, a move from `mps` to float64 on the CPU gives wrong numbers (PyTorch issue 197715).
    """
    if tensor.is_mps:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)
