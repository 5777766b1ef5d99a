import pickle
import struct
import zlib

import numpy as np
import pytest
import torch

from rulebound import ModelError, logic
from tests.logic.helpers import random_conv_net, random_net


def sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


# Written by hand from the documented layout: [x0 > 1.5 and not x1 > -2, not x1 > -2], with tau 2 and bias 1.
VERSION_1 = sealed(
    struct.pack("<8s10I5d", b"RBCIRC\r\n", 1, 2, 3, 0, 0, 0, 2, 1, 2, 1, -np.inf, np.inf, 0, 2, 1)
    + struct.pack("<2i2dB2i2i", 1, 3, 1.5, -2, 1, 1, 2, 6, 5)
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.circuit"


def test_version_1_opens_and_is_what_save_writes(path):
    path.write_bytes(VERSION_1)
    circuit = logic.Circuit.load(path)
    assert circuit.scores([[2.0, -3], [1.5, -2], [9, 0]]).tolist() == [[1.5, 1.5], [1, 1.5], [1, 1]]
    circuit.save(path)
    assert path.read_bytes() == VERSION_1


def test_reloaded_circuit_is_the_same(path):
    circuit, x = logic.to_circuit(random_conv_net()), torch.randint(256, (90, 2, 7, 6), dtype=torch.uint8)
    circuit.save(str(path))
    loaded = logic.Circuit.load(str(path))
    assert torch.equal(loaded.scores(x), circuit.scores(x)) and loaded.summary() == circuit.summary()
    for wrong in (x / 255, x.permute(0, 2, 3, 1)):
        with pytest.raises(ModelError):
            loaded.predict(wrong)


def test_every_truncation_and_every_changed_byte_is_refused(path):
    files = [VERSION_1[:size] for size in range(len(VERSION_1))] + [VERSION_1 + b"\0"]
    files += [VERSION_1[:at] + bytes([VERSION_1[at] ^ 0x21]) + VERSION_1[at + 1 :] for at in range(len(VERSION_1))]
    for data in files:
        path.write_bytes(data)
        with pytest.raises(ModelError, match=path.name):
            logic.Circuit.load(path)


def test_wrong_content_with_a_right_checksum_is_refused_or_runs(path):
    logic.to_circuit(random_net(4, [9, 6], encoder=logic.ThermometerEncoder([-1, 2]))).save(path)
    original, rng, refused = np.frombuffer(path.read_bytes()[:-4], np.uint8), np.random.default_rng(0), 0
    for _ in range(600):
        data = original.copy()
        data[rng.integers(len(data), size=2)] = rng.choice([0, 1, 2, 3, 9, 127, 128, 255], 2)
        path.write_bytes(sealed(data.tobytes()))
        try:
            counts = logic.Circuit.load(path).counts(rng.random((3, 4)))
        except ModelError:
            refused += 1
        else:
            assert 0 <= counts.min() <= counts.max() <= 2
    assert 300 < refused < 600


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(8, 3, "version 3"), (36, 2**31, "limit"), (113, 3, "wiring"), (113, 2**32 - 1, "wiring"), (121, 8, "outputs")],
)
def test_messages_name_the_cause(path, offset, value, message):
    path.write_bytes(sealed(VERSION_1[:offset] + struct.pack("<I", value) + VERSION_1[offset + 4 : -4]))
    with pytest.raises(ModelError, match=message):
        logic.Circuit.load(path)


def test_a_checkpoint_is_not_a_circuit(path):
    torch.save(random_net().state_dict(), path)
    with pytest.raises(ModelError, match="not a file written by"):
        logic.Circuit.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(VERSION_1)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        logic.to_circuit(random_net()).save(path)
    assert path.read_bytes() == VERSION_1 and list(path.parent.iterdir()) == [path]


def test_damage_is_called_damage_in_files_and_pickles(path):
    circuit = logic.to_circuit(random_net(4, [9, 6], encoder=logic.ThermometerEncoder.fit(torch.randn(9, 4), 2)))
    circuit.save(path)
    data = path.read_bytes()
    for at in range(8, len(data)):  # Also in the version, where the advice to upgrade would be wrong.
        path.write_bytes(damaged := data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(ModelError, match="damaged"):
            logic.Circuit.load(path)
        with pytest.raises(ModelError, match="damaged"):
            pickle.loads(pickle.dumps(circuit).replace(data, damaged))
