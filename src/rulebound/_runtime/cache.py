"""The disk cache of compiled kernels: one file for each signature, checked before it is loaded.

Numba's own cache misses an edit to a callee in another file, and runs whatever bytes it finds.
"""

import contextlib
import functools
import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

from rulebound._runtime.files import write_file

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (rulebound[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def attach_cache(dispatcher: Any) -> None:
    """Have a Numba dispatcher keep its compiled code on disk, or say why it cannot."""
    try:
        cache = caching.FunctionCache(dispatcher.py_func)
    except RuntimeError:  # Numba found no folder that it can write to.
        _announce("compiling kernels on every run; set NUMBA_CACHE_DIR to a writable folder to keep them.")
        return
    name = getattr(getattr(cache, "_impl", None), "filename_base", None)
    if name is None or not hasattr(cache, "_cache_file") or not hasattr(dispatcher, "_cache"):
        _announce(f"compiling kernels on every run, since the cache of Numba {numba.__version__} is not a known one.")
        return
    cache._cache_file = _Files(Path(cache.cache_path), name, Path(dispatcher.py_func.__code__.co_filename))
    dispatcher._cache = _Forgiving(cache)


def remembered(function: Any, key: Any, make: Callable[[], Any], work: str) -> Any:
    """`make()`, kept on disk beside the kernels for as long as the sources of `function` and `make` stay the same."""
    try:
        folder = Path(caching.FunctionCache(function).cache_path)
    except RuntimeError:
        return make()
    files = _Files(folder, function.__name__, Path(function.__code__.co_filename))
    key = key, _source_digest(Path(make.__code__.co_filename))
    if (result := files.load(key)) is None:
        _announce(f"{work}; later runs load it from disk.")
        result = make()
        with contextlib.suppress(OSError):  # The kernels' cache has said why.
            files.save(key, result)
    return result


class _Files:
    """In the place of Numba's `IndexDataCacheFile`. A file is a checksum and a pickle of the key and the code.

    The checksum also covers the source and the compiler's version, so a stale file looks like a damaged one.
    """

    def __init__(self, folder: Path, name: str, source: Path) -> None:
        self._folder, self._name = folder, name
        self._stamp = repr((_source_digest(source), numba.config.BOUNDSCHECK, numba.__version__, llvmlite.__version__))

    def load(self, key: Any) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(payload):
            return None
        saved_key, code = pickle.loads(payload)
        return code if saved_key == key else None

    def save(self, key: Any, code: Any) -> None:
        payload = serialize.dumps((key, code))
        write_file(self._path(key), self._checksum(payload) + payload)

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._name}.*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp.encode() + payload).digest()


class _Forgiving:
    """Numba's `FunctionCache`, except that trouble with the disk costs a compilation and never the call."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.cache_path, self.flush = cache.cache_path, cache.flush

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = self._cache.load_overload(signature, context)
        except (ImportError, AttributeError):  # The pickle names the class of an argument, which has since moved.
            compiled = None
        if compiled is None:
            _announce("compiling kernels for this machine; later runs load them from disk.")
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            self._cache.save_overload(signature, compiled)
        except OSError as error:
            _announce(f"cannot keep compiled kernels ({error.strerror}); set NUMBA_CACHE_DIR to another folder.")


@functools.cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """A file's text, and the files of this library that it imports at top level."""
    text = file.read_bytes()
    imported = []
    for module, names in _IMPORT.findall(text):
        base = _SOURCE_ROOT.joinpath(*module.decode().split("."))
        imported += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names.decode()))]
    return text, [path for path in imported if path.is_file()]


@functools.cache
def _source_digest(file: Path) -> str:
    """A hash of `file` and all that it imports."""
    files = [file]
    for current in files:
        files += [path for path in dict.fromkeys(_read(current)[1]) if path not in files]
    return hashlib.sha256(b"".join(_read(path)[0] for path in files)).hexdigest()


@functools.cache
def _announce(message: str) -> None:
    """Each message is printed once."""
    print(f"rulebound: {message}", file=sys.stderr)
