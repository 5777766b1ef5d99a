"""Loaders for CIFAR-10 and for data sets in MNIST's format. They use no pickle, and never substitute data.

CIFAR-10 is by Krizhevsky, Nair and Hinton; Fashion-MNIST is by Xiao, Rasul and Vollgraf at Zalando Research.
"""

import gzip
import hashlib
import http.client
import io
import math
import os
import shutil
import struct
import tarfile
import tempfile
import urllib.request
import zlib
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rulebound import ModelError

CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
FASHION_MNIST_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # From Debian's `dataset-fashion-mnist`.
MAX_BYTES = 2**31  # In one file, uncompressed. The largest set in this format, EMNIST, has 0.55 GB.

_CIFAR_ARCHIVE, _CIFAR_FOLDER = "cifar-10-binary.tar.gz", "cifar-10-batches-bin"
_CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.
_UNSIGNED_BYTES = b"\0\0\x08"  # How an IDX file of them starts; the number of axes follows.
_DAMAGE = (OSError, EOFError, zlib.error, tarfile.TarError)


class ImageData(NamedTuple):
    """Images as uint8 `[samples, channels, height, width]` in 0..255, and labels as int64 `[samples]`."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def _read_idx_stream(stream: IO[bytes] | gzip.GzipFile, path: Path) -> Tensor:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
        raise ModelError(f"{path} is not an IDX file of unsigned bytes: it starts with {magic!r}.")
    header = stream.read(4 * magic[3])
    if len(header) < 4 * magic[3]:
        raise ModelError(f"{path} ends inside its header. Fetch it again.")
    shape = struct.unpack(f">{magic[3]}I", header)
    if not 0 < (size := math.prod(shape)) <= MAX_BYTES:
        raise ModelError(f"{path} declares the shape {shape}; it must have from 1 to {MAX_BYTES:,} bytes.")
    data = bytearray()
    while len(data) <= size and (piece := stream.read(2**24)):  # A false header must not reserve its memory.
        data += piece
    if len(data) != size:
        problem = f"only {len(data):,}" if len(data) < size else "more"
        raise ModelError(f"{path} declares {size:,} bytes in the shape {shape}, but has {problem}. Fetch it again.")
    return torch.frombuffer(data, dtype=torch.uint8).view(shape)


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """One file in MNIST's IDX format, gzipped or not, as a uint8 tensor of its shape."""
    path = Path(path)
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the name cannot say whether it is compressed.
        compressed = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            return _read_idx_stream(gzip.GzipFile(fileobj=file) if compressed else file, path)
        except _DAMAGE as error:
            raise ModelError(f"{path} is damaged ({error}). Fetch it again.") from error


def _find_idx(folder: Path, split: str, content: str) -> Path:
    """The file for a split, under the names that browsers, unpackers and MNIST's relatives give it."""
    starts = {"train": ("train",), "test": ("t10k", "test")}[split]
    endings = tuple(f"{start}-{content}-ubyte" for start in starts)
    found = [path for path in sorted(folder.glob("*")) if path.is_file() and not path.name.startswith(".")]
    names = {path: path.name.lower().removesuffix(".gz").replace(".", "-").replace("_", "-") for path in found}
    found = [path for path in found if names[path].endswith(endings)]
    if not found:
        raise FileNotFoundError(
            f"{folder} has no {endings[0]} or {endings[0]}.gz. Put the data set's four files there."
        )
    if len({names[path] for path in found}) > 1:
        raise ModelError(f"{folder} holds several data sets: {[path.name for path in found]}. Give each a folder.")
    return found[0]


def load_mnist(folder: str | os.PathLike[str]) -> ImageData:
    """MNIST, Fashion-MNIST or another data set in their format, from a folder with its four files."""
    tensors = []
    for split in ("train", "test"):
        paths = [_find_idx(Path(folder).expanduser(), split, content) for content in ("images-idx3", "labels-idx1")]
        images, labels = map(read_idx, paths)
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise ModelError(
                f"{paths[0]} has the shape {list(images.shape)} and {paths[1].name} {list(labels.shape)}; they must "
                "be [samples, height, width] and [samples]. Check that both come from the same data set."
            )
        tensors += [images.unsqueeze(1), labels.long()]
    return ImageData(*tensors)


def load_fashion_mnist(folder: str | os.PathLike[str] | None = None) -> ImageData:
    """Fashion-MNIST from a folder, by default the one that Debian's package installs."""
    if folder is None and not FASHION_MNIST_FOLDER.is_dir():
        raise FileNotFoundError(
            f"Fashion-MNIST is not in {FASHION_MNIST_FOLDER}. Install Debian's or Ubuntu's dataset-fashion-mnist, or "
            "give a folder with the four files from https://github.com/zalandoresearch/fashion-mnist."
        )
    return load_mnist(FASHION_MNIST_FOLDER if folder is None else folder)


def _check_archive(file: io.BufferedReader | io.BufferedRandom, origin: object) -> None:
    file.seek(0)
    digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if digest != CIFAR10_MD5:
        raise ModelError(f"{origin} has the MD5 sum {digest}, not CIFAR-10's {CIFAR10_MD5}. Fetch it again.")
    file.seek(0)


def _download(archive: Path) -> None:
    """The archive gets its name only once it is whole."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        with (partial := Path(scratch, archive.name)).open("w+b") as file:
            try:
                with urllib.request.urlopen(CIFAR10_URL, timeout=60) as response:
                    shutil.copyfileobj(response, file)
            except (OSError, http.client.HTTPException) as error:
                raise OSError(f"Could not download {CIFAR10_URL} ({error}). Save that file as {archive}.") from error
            _check_archive(file, CIFAR10_URL)
        partial.replace(archive)


def _read_archive(archive: Path) -> dict[str, bytes]:
    with archive.open("rb") as file:
        _check_archive(file, archive)
        with tarfile.open(fileobj=file, mode="r|gz") as members:
            return {Path(member.name).name: data.read() for member in members if (data := members.extractfile(member))}


def _read_batch(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise ModelError(f"{path} has more than {MAX_BYTES:,} bytes, so it is not a CIFAR-10 batch.")
    return path.read_bytes()


def _cifar_records(data: bytes, origin: Path) -> np.ndarray:
    if not data or len(data) % _CIFAR_RECORD:
        raise ModelError(f"{origin} has {len(data):,} bytes, not whole records of {_CIFAR_RECORD}. Fetch it again.")
    records = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)
    if records[:, 0].max() > 9:
        raise ModelError(f"{origin} has the label {records[:, 0].max()}; CIFAR-10's are 0 to 9. Fetch it again.")
    return records


def load_cifar10(folder: str | os.PathLike[str], *, download: bool = False) -> ImageData:
    """CIFAR-10's binary version from a folder that holds its archive, its unpacked folder or its six `.bin` files.

    With `download`, fetch the archive (162 MB) into the folder if the data is not there.
    """
    root = Path(folder).expanduser()
    unpacked = root / _CIFAR_FOLDER if (root / _CIFAR_FOLDER).is_dir() else root
    archive = root / _CIFAR_ARCHIVE
    missing = [name for name in _CIFAR_FILES if not (unpacked / name).is_file()]
    if missing and download and not archive.is_file():
        _download(archive)
    if missing and not archive.is_file():
        raise FileNotFoundError(
            f"{root} has neither {_CIFAR_ARCHIVE} nor {missing[0]}. Pass download=True, or save {CIFAR10_URL} there. "
            "The Python version of CIFAR-10 is a pickle, and is not read."
        )
    files = _read_archive(archive) if missing else {name: _read_batch(unpacked / name) for name in _CIFAR_FILES}
    batches = [_cifar_records(files[name], unpacked / name) for name in _CIFAR_FILES]
    if len(counts := {len(batch) for batch in batches[:5]}) > 1:
        raise ModelError(f"The batches in {unpacked} differ in size: {sorted(counts)} images. Fetch them again.")
    tensors = []
    for records in (np.concatenate(batches[:5]), batches[5]):
        tensors += [torch.tensor(records[:, 1:]).reshape(-1, 3, 32, 32), torch.tensor(records[:, 0]).long()]
    return ImageData(*tensors)
