"""A training run on disk, from which it resumes as if it had never stopped."""

import os
import pickle
import time
from collections.abc import Sequence
from typing import Any

import torch

from rulebound.errors import ModelError
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.storage import check_format, check_writable, save
from rulebound.multistage.training.logs import History

_KIND, _VERSION = "rulebound training checkpoint", 1
_INTERVAL = 10.0  # Seconds of work that a crash may cost.


class Checkpoint:
    """Keeps `history`, and those `parts` that have a `state_dict`, in `file`. The first part is the policy.

    The first rank alone touches the file. With no file, nothing happens.
    """

    def __init__(self, file: str | os.PathLike | None, history: History, parts: Sequence[Any], ranks: Ranks) -> None:
        self._file, self._history, self._ranks = file, history, ranks
        self._policy, *others = (part for part in parts if hasattr(part, "state_dict"))
        self._parts = {f"{type(part).__name__} {k}": part for k, part in enumerate(others)}
        self._written = time.perf_counter()

    def resume(self) -> None:
        content = self._ranks.gather(self._read)[0] if self._file is not None else None
        if content is None:
            return
        shapes = [
            {k: getattr(v, "shape", ()) for k, v in s.items()} for s in (content["policy"], self._policy.state_dict())
        ]
        if shapes[0] != shapes[1]:
            raise ModelError(f"the checkpoint {self._file} holds another kind of policy; remove it or name another")
        self._policy.load_state_dict(content["policy"])
        for name in self._parts.keys() & content["parts"].keys():
            self._parts[name].load_state_dict(content["parts"][name])
        for name in History.COLUMNS:
            setattr(self._history, name, content["history"][name].tolist())
        torch.set_rng_state(content["generator"])

    def write_if_due(self) -> None:
        if time.perf_counter() - self._written > _INTERVAL:
            self.write()

    def write(self) -> None:
        if self._file is None or self._ranks.rank > 0:
            return
        columns = {name: getattr(self._history, name)[: len(self._history)] for name in History.COLUMNS}
        content = {
            "kind": _KIND,
            "version": _VERSION,
            "policy": self._policy.state_dict(),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "history": {
                k: torch.tensor(v, dtype=torch.int64 if k == "skipped" else torch.float64) for k, v in columns.items()
            },
            "generator": torch.get_rng_state(),
        }
        save(content, check_writable(self._file))
        self._written = time.perf_counter()

    def _read(self) -> dict[str, Any] | None:
        if self._file is None or self._ranks.rank > 0 or not check_writable(self._file).exists():
            return None
        try:
            content = torch.load(self._file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
            raise ModelError(f"{self._file} cannot be read as a checkpoint; remove it or name another file") from error
        check_format(content, _KIND, _VERSION, self._file)
        return content
