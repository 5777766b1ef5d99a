"""Opening modules that an earlier release saved whole, as with `torch.save(net)`."""

import importlib
import pickle
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from rulebound.errors import ModelError

__all__ = ["load"]


class _Unpickler(pickle.Unpickler):
    """Asks the part that a class belonged to what stands for it today."""

    def find_class(self, module: str, name: str) -> Any:
        package, part, *_ = f"{module}.".split(".")
        if package != "rulebound":
            return super().find_class(module, name)
        table = f"rulebound.{part if part in ('logic', 'multistage', 'problems') else 'projection'}.version1"
        try:
            found = importlib.import_module(table).find_class(module, name) if find_spec(table) else None
            return super().find_class(module, name) if found is None else found
        except (ImportError, AttributeError) as error:
            raise ModelError(
                f"the file holds a {module}.{name}, which is not part of any stored format. Open it with the release "
                "that wrote it, and save the module alone, or its state_dict."
            ) from error


def load(path: Any, map_location: Any = None) -> Any:
    """`torch.load(path, map_location, weights_only=False)` for a file of this or any earlier release.

    Like any pickle, the file can run code: open only those that you trust. Save the result again, and `torch.load`
    opens it from then on.
    """
    module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())
    return torch.load(path, map_location, pickle_module=module, weights_only=False)
