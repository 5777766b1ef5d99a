"""Sharing scenarios among the processes of `torch.distributed`. With no process group there is one rank."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


class Ranks:
    """The default process group, or this process alone if there is none or `shared` is false."""

    def __init__(self, shared: bool = True) -> None:
        active = shared and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if active else (0, 1)

    def share(self, count: int) -> range:
        """This rank's part of `count` samples. The parts follow one another in the order of the ranks."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, task: Callable[[], T]) -> list[T]:
        """Every rank's result of `task`. If one raises, all do, so that none is left waiting."""
        if self.size == 1:
            return [task()]
        outcomes: list = [None] * self.size
        try:
            outcome: tuple = task(), None
        except (Exception, KeyboardInterrupt) as error:
            outcome = None, error
        dist.all_gather_object(outcomes, outcome)
        for _, failure in [outcome, *outcomes]:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def add_gradients(self, parameters: list[Tensor]) -> None:
        """Replace each parameter's gradient by its sum over the ranks."""
        if self.size > 1:
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in parameters])
            dist.all_reduce(flat)
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter).to(parameter.dtype)
