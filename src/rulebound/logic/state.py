"""What a module's `state_dict` holds beside its tensors: the sizes and settings that decide its output."""

from typing import Any

import torch
from torch import Tensor, nn

from rulebound.errors import ModelError

_KEY = "_extra_state"  # Torch's name for what `get_extra_state` returns.


class StateDictError(ModelError, RuntimeError):
    """A `state_dict` does not fit. It is a `RuntimeError` too, like torch's own errors of that kind."""

    __module__ = "rulebound.logic"


class SavedModule(nn.Module):
    """A module that saves its sizes, which a `state_dict` must match, and then its settings, which it replaces.

    Both are one vector, so that the `state_dict` holds only tensors. It has the bits of float64 numbers as int64, which
    every device holds and code that casts or averages weights leaves alone. The first release saved neither: its
    `state_dict`s are checked as far as their tensors allow, and leave the settings as they are.
    """

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def _settings(self) -> list[float]:
        return []

    def _settings_fit(self, values: list[float]) -> bool:
        return not values

    def _restore(self, values: list[float]) -> None:
        """Take the settings that `_settings` gave."""

    def _check_tensors(self, state: dict[str, Any], prefix: str) -> None:
        """Raise `StateDictError` if the module's own parameters or buffers in `state` do not fit."""

    def get_extra_state(self) -> Tensor:
        sizes = [size for group in self._sizes().values() for size in group]
        return torch.tensor([*sizes, *self._settings()], dtype=torch.float64, device="cpu").view(torch.int64)

    def set_extra_state(self, state: Tensor) -> None:
        self._restore(_numbers(state)[sum(map(len, self._sizes().values())) :])

    def _check_extra_state(self, saved: Any, prefix: str) -> None:
        place = f'"{prefix[:-1]}"' if prefix else "The module"
        if not isinstance(saved, Tensor) or saved.ndim != 1 or saved.dtype != torch.int64:
            raise StateDictError(f'"{prefix}{_KEY}" must be an int64 vector. Leave it as it is when you cast weights.')
        values = _numbers(saved)
        for name, own in self._sizes().items():
            given, values = values[: len(own)], values[len(own) :]
            if given != list(own):
                raise StateDictError(
                    f"size mismatch: {place} has {name} {_shown(given)} in the checkpoint, but this "
                    f"{type(self).__name__} has {_shown(own)}. Build it with the checkpoint's sizes."
                )
        if not self._settings_fit(values):
            raise StateDictError(f"{place} has settings in the checkpoint that are not a {type(self).__name__}'s.")

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        """Get ready to load `state`, which has passed all checks."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Torch would load each tensor in turn, and report the misfits once the model is half changed.
        for name, module in self.named_modules(prefix=prefix[:-1]):
            if isinstance(module, SavedModule):
                own = f"{name}." if name else ""
                module._check_tensors(state, own)
                if own + _KEY in state:
                    module._check_extra_state(state[own + _KEY], own)
        self._make_room(state, prefix)
        state.setdefault(prefix + _KEY, self.get_extra_state())  # `state` is torch's copy.
        super()._load_from_state_dict(state, prefix, *rest)


def _numbers(saved: Tensor) -> list[float]:
    return saved.cpu().view(torch.float64).tolist()


def _shown(sizes: Any) -> str:
    return " × ".join(f"{size:.10g}" for size in sizes)
