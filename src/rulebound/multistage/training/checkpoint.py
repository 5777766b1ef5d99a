"""A training run on disk, from which it resumes as if it had never stopped."""

import os
import time
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rulebound._runtime.files import check_writable
from rulebound.errors import ModelError
from rulebound.multistage import storage
from rulebound.multistage.model.risk import CVaR
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.training.logs import History

_KIND = "rulebound training checkpoint"
_INTERVAL = 10.0  # Seconds of work that a crash may cost.
_PROBED_NUMBERS, _PROBED_SCENARIOS = 200_000, 4096  # How much a sampler draws to show what it is.
_REMEDY = "remove it or name another file"


class Checkpoint:
    """Keeps `history`, `policy` and the `state_dict`s of `parts` in `file`. The first rank alone touches it.

    A run is resumed only if it has the same `owner`. Its `settings` may change on the way, but not once it has ended.
    """

    def __init__(
        self,
        file: str | os.PathLike,
        history: History,
        policy: nn.Module,
        parts: Mapping[str, Any],
        owner: storage.Owner,
        settings: storage.Owner,
        ranks: Ranks,
    ) -> None:
        self._file, self._history, self._policy, self._parts = file, history, policy, parts
        self._owner, self._settings, self._ranks = owner, settings, ranks
        self._written = time.perf_counter()

    def resume(self, batches: float, seconds: float) -> None:
        """Load the file, if there is one, for a run with this budget."""
        content = self._ranks.gather(self._read)[0]
        if content is None:
            return
        clock, source = content["history"]["seconds"], f"the checkpoint {self._file}"
        storage.check_weights(content["policy"], self._policy, source, _REMEDY)
        found = storage.differences(content.get("owner", {}), self._owner)
        if len(clock) >= batches or (len(clock) and clock[-1] >= seconds):
            found = found or storage.differences(content.get("settings", {}), self._settings)
        if found:
            raise ModelError(f"{source} is of another run ({found}); {_REMEDY}")
        for name, part in self._parts.items():  # The optimizer comes first, and may still refuse.
            if name in content["parts"]:
                part.load_state_dict(content["parts"][name])
        self._policy.load_state_dict(content["policy"])
        columns = {"infeasible": torch.zeros(len(clock), dtype=torch.int64)} | content["history"]  # Version 1 lacks it.
        for name in History.COLUMNS:
            setattr(self._history, name, columns[name].tolist())
        torch.set_rng_state(content["generator"])

    def write_if_due(self) -> None:
        if time.perf_counter() - self._written > _INTERVAL:
            self.write()

    def write(self) -> None:
        if self._ranks.rank > 0:
            return
        columns = {name: getattr(self._history, name)[: len(self._history)] for name in History.COLUMNS}
        content = {
            "settings": self._settings,
            "policy": self._policy.state_dict(),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "history": {name: torch.from_numpy(np.array(column)) for name, column in columns.items()},
            "generator": torch.get_rng_state(),
        }
        storage.save(storage.sealed(_KIND, self._owner, content), check_writable(self._file))
        self._written = time.perf_counter()

    def _read(self) -> dict[str, Any] | None:
        if self._ranks.rank > 0 or not check_writable(self._file).exists():
            return None
        try:
            content = torch.load(self._file, map_location="cpu", weights_only=True)
            with zipfile.ZipFile(self._file) as archive:  # Torch writes checksums, but does not read them.
                damaged = archive.testzip()
        except Exception as error:  # Damaged bytes can raise anything.
            raise ModelError(f"{self._file} cannot be read as a checkpoint; {_REMEDY}") from error
        if damaged:
            raise ModelError(f"{self._file} is damaged: the checksum of {damaged} is wrong; {_REMEDY}")
        storage.check_seal(content, _KIND, self._file)
        return content


def named_parts(descent: Any, batcher: Any, others: Sequence[Any]) -> dict[str, Any]:
    """The names under which the parts of a run are stored. `others` count only if they have a `state_dict`."""
    stored = [part for part in others if hasattr(part, "state_dict")]
    numbered = {f"{type(part).__name__} {k}": part for k, part in enumerate(stored, 2)}
    return {"Descent 0": descent, "_Batcher 1": batcher, **numbered}


def run_owner(problem: Problem, policy: nn.Module, risk: CVaR) -> storage.Owner:
    """All that says what is being trained, and for what."""
    is_derived = problem.penalty is problem.calibration.penalty  # Then it follows from the rest.
    prices = "derived" if is_derived else storage.numbers_text([*problem.penalty, *problem.penalty_l2])
    owner = storage.problem_owner(problem) | storage.policy_owner(policy)
    owner["the penalties"] = prices
    owner["the risk measure"] = "the mean" if risk.is_mean else f"CVaR({risk.level:g}, {risk.weight:g})"
    numbers = problem.horizon * (problem.uncertainty_size + problem.state_size)
    count = int(np.clip(_PROBED_NUMBERS // numbers, 1, _PROBED_SCENARIOS))
    for name, draw in {"the sampler": problem.sample, "the initial state": problem.sample_initial_states}.items():
        first, second = (np.ravel(draw(count, 0)) for _ in range(2))
        if np.array_equal(first, second):  # One that ignores its generator cannot be recognised.
            mixture = np.abs(first) @ np.sqrt(np.arange(1, len(first) + 1)), first.max(initial=0), (first < 0).sum()
            owner[name] = [storage.numbers_text(mixture)]
    return owner
