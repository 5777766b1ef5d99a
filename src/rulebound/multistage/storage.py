"""Files that training writes."""

import os
from pathlib import Path
from typing import Any

import torch

from rulebound.errors import ModelError


def check_writable(file: str | os.PathLike) -> Path:
    """Refuse now a file that could not be written after the work is done."""
    path = Path(file)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ModelError(f"cannot write {path}: it must be a file in a folder that exists and can be written")
    return path


def save(content: Any, path: Path) -> None:
    """`torch.save`, such that a crash leaves the earlier file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        torch.save(content, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(content: Any, kind: str, version: int, source: object) -> None:
    """Refuse what is not a `kind` of a format that this release reads."""
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ModelError(f"{source} is not a {kind}")
    if content.get("version") != version:
        raise ModelError(f"{source} has format {content.get('version')}, and this release reads {version}; upgrade")
