"""A projector as one line of ASCII: `rulebound:CHECKSUM:DATA`. This is a stored format.

The data are `Projector.to_plain`, which has the version, as JSON, compressed by zlib, in base 64.
"""

import base64
import hashlib
import json
import weakref
import zlib

from rulebound.errors import ModelError
from rulebound.projection.projector import Projector

MAX_BYTES = 2**30  # Of the JSON.
_HEAD = len("rulebound:") + 2 * hashlib.sha256().digest_size + 1
_texts: weakref.WeakKeyDictionary[Projector, str] = weakref.WeakKeyDictionary()
_loaded: dict[str, Projector] = {}  # By checksum. A program does not say when it is done with its models.


def _head(data: bytes) -> str:
    return f"rulebound:{hashlib.sha256(data).hexdigest()}:"


def write_text(projector: Projector) -> str:
    if projector not in _texts:
        plain = projector.to_plain() | {"owner": "exported"}  # Without that random token, equal models have one text.
        data = base64.b64encode(zlib.compress(json.dumps(plain, separators=(",", ":")).encode(), 1))
        _texts[projector] = _head(data) + data.decode()
    return _texts[projector]


def read_text(text: str) -> Projector:
    """A model is checked and compiled when it is first seen."""
    if (projector := _loaded.get(text[:_HEAD])) is None:
        data = text[_HEAD:].encode()
        if text[:_HEAD] != _head(data):
            raise ModelError("the model in this exported program is damaged: its checksum differs. Export it again.")
        try:
            plain = json.loads(zlib.decompressobj().decompress(base64.b64decode(data), MAX_BYTES))
        except (ValueError, zlib.error, RecursionError) as error:
            raise ModelError(f"the model in this exported program cannot be read ({error}). Export it again.") from None
        projector = _loaded[text[:_HEAD]] = Projector.from_plain(plain)
    return projector
