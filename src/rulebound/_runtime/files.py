"""Writing a file such that a crash leaves the earlier one whole."""

import contextlib
import os
import re
import secrets
from pathlib import Path

from rulebound.errors import ModelError

PathLike = str | os.PathLike[str]
_NAME_LENGTH = 56  # So much of a name goes into its partial file's: in UTF-8 that stays under 255 bytes.


def check_writable(file: PathLike) -> Path:
    """Refuse now a file that could not be written after the work is done."""
    path = Path(file)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ModelError(f"cannot write {path}: it must be a file in a folder that exists and can be written")
    return path


def write_file(file: PathLike, data: bytes) -> None:
    """Write a whole file or, if that fails, leave the one that is there. Links and permissions are kept.

    What a killed write of the same file has left behind is deleted.
    """
    target = Path(file)
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        target.write_bytes(data)
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {file}: there is no folder {target.parent}.")
    prefix = f".{target.name[:_NAME_LENGTH]}."
    _delete_partial_files(target.parent, prefix)
    while not _replace(target, target.with_name(f"{prefix}{secrets.token_hex(8)}.partial"), data):
        pass


def _delete_partial_files(folder: Path, prefix: str) -> None:
    is_partial = re.compile(re.escape(prefix) + r"[0-9a-f]+\.partial").fullmatch
    with contextlib.suppress(OSError):  # They may be another user's.
        for name in filter(is_partial, os.listdir(folder)):
            (folder / name).unlink(missing_ok=True)


def _replace(target: Path, partial: Path, data: bytes) -> bool:
    """False if another writer took `partial` for the remains of a killed write, and deleted it."""
    try:
        with partial.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())  # Else a power cut can keep the new name and lose the bytes.
        try:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        except FileNotFoundError:
            return False
        return True
    finally:
        partial.unlink(missing_ok=True)
