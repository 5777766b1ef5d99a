"""Layers and models are stored as versioned plain data, and those of version 1 still open."""

import io
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import rulebound as rb
from rulebound import migrate

VERSION_1 = Path(__file__).parent / "version1" / "whole.pt"


def check_answers(stored):
    x, (exact, given) = stored["x"], stored["modules"]["exact"]
    for name, (module, keywords) in stored["modules"].items():
        torch.testing.assert_close(module(x, **keywords), stored["answers"][name], atol=1e-5, rtol=0)
    assert type(exact) is rb.DisjunctiveProjectionLayer and type(stored["model"]) is rb.DisjunctiveModel
    assert torch.equal(exact.project(x, **given).choices, stored["choices"])
    assert stored["modules"]["network"][0].layer.options == rb.Options(norm="l1")
    torch.testing.assert_close(rb.project(stored["model"], x, **given).y, exact(x, **given))


def test_version_1_opens_and_saves_again():
    stored, file = migrate.load(VERSION_1), io.BytesIO()
    check_answers(stored)
    torch.save(stored, file)
    check_answers(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    check_answers(migrate.load(io.BytesIO(file.getvalue())))


def test_a_pickle_is_plain_data_under_public_names():
    stored = migrate.load(VERSION_1)
    layer, given = stored["modules"]["hull"]
    result = layer.project(stored["x"], **given)
    data = pickle.dumps([stored, result, layer.options], 2)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL" and name.startswith("rulebound")}
    assert names and all(name.split()[0] == "rulebound" and name.split()[1] in rb.__all__ for name in names)
    assert torch.equal(pickle.loads(data)[1].distance, result.distance)
    plain = layer.__getstate__()["projection"]
    assert plain["version"] == 2 and json.loads(json.dumps(plain)) == plain


def test_a_stored_condition_is_still_judged_as_written():
    model = rb.DisjunctiveModel(1)
    model.add(rb.implies(model.parameter("p") + 0.7 <= 0.8, model.outputs[0] >= 1))
    p = torch.tensor(0.1) + torch.arange(-20, 20) * 1e-8
    layer = pickle.loads(pickle.dumps(rb.DisjunctiveProjectionLayer(model)))
    assert torch.equal(layer(torch.zeros(40, 1), p=p)[:, 0] == 1, p + 0.7 <= 0.8)


def test_a_later_version_is_refused_by_name():
    model = rb.DisjunctiveModel(1)
    with pytest.raises(rb.ModelError, match="version 3"):
        model.__setstate__(model.__getstate__() | {"version": 3})
