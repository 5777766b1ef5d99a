"""Sharing scenarios among the processes of `torch.distributed`. With no process group there is one rank."""

import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist
from tqdm.auto import tqdm

from rulebound.errors import ModelError

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # For each default group.


def _cpu_group() -> Any:
    """The default group if it takes CPU tensors, as NCCL does not, and else a Gloo group of the same ranks."""
    if "cpu:" in dist.get_backend_config():
        return None
    if (world := dist.group.WORLD) not in _cpu_groups:
        _cpu_groups[world] = dist.new_group(backend="gloo")
    return _cpu_groups[world]


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


class Ranks:
    """The default process group, or this process alone if there is none or `shared` is false.

    All that the ranks exchange goes through the CPU, where the solves are.
    """

    def __init__(self, shared: bool = True) -> None:
        active = shared and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if active else (0, 1)
        self._group = _cpu_group() if self.size > 1 else None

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
        dist.all_gather_object(outcomes, outcome, group=self._group)
        for _, failure in [outcome, *outcomes]:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def agree(self, task: Callable[[], T], data: Callable[[T], Iterable[np.ndarray | None]], remedy: str) -> T:
        """This rank's result of `task`, whose `data` must be the same on all ranks."""
        if self.size == 1:
            return task()
        results = []

        def digest() -> bytes:
            results.append(task())
            arrays = [array for array in data(results[0]) if array is not None]
            return hashlib.sha256(b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)).digest()

        first, *others = self.gather(digest)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ModelError(f"ranks 0 and {rank} have different scenarios or initial states; {remedy}")
        return results[0]

    def progress_bar(self, shown: bool | None, done: float = 0.0) -> tqdm:
        """A bar from `done` to 1, on the first rank alone. If `shown` is None, it shows in a terminal or a notebook."""
        hidden = None if shown is None else not shown
        layout = "{l_bar}{bar}| {elapsed}{postfix}"
        return tqdm(total=1.0, initial=min(done, 1.0), disable=self.rank > 0 or hidden, bar_format=layout)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                copy = tensor.detach().cpu().contiguous()
                dist.broadcast(copy, 0, group=self._group)
                tensor.detach().copy_(copy)

    def add_gradients(self, parameters: list[Tensor]) -> None:
        """Replace each parameter's gradient by its sum over the ranks."""
        if self.size > 1:
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
            flat = torch.cat([gradient.reshape(-1).cpu() for gradient in gradients])
            dist.all_reduce(flat, group=self._group)
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter).to(parameter.dtype).to(parameter.device)
