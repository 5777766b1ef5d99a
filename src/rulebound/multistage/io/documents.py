"""JSON files, and messages that say where in one something is wrong."""

import contextlib
import gzip
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten

MAX_BYTES = 2**28


def read_json(path: str | os.PathLike, kind: str) -> Any:
    """The content of a file, which may be gzipped, in the format called `kind`."""
    with (gzip.open if Path(path).suffix.lower() == ".gz" else open)(path, "rb") as file:
        try:
            text = file.read(MAX_BYTES + 1)
            document = json.loads(text) if len(text) <= MAX_BYTES else None
        except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ModelError(f"{path} is not JSON, as a {kind} file is: {error}") from None
    if len(text) > MAX_BYTES:
        raise ModelError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a {kind} file may take")
    return document


@contextlib.contextmanager
def located(place: str, kind: str = "MathOptFormat") -> Iterator[None]:
    """Turn what a malformed document raises into a `ModelError` that begins with `place`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None
    except KeyError as error:
        raise ModelError(f"{place}: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ModelError(f"{place}: this is not valid {kind} ({error})") from None


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ModelError(f"expected a number, but found {shorten(repr(value))}")
    return float(value)
