"""One sample takes a shorter way than a batch, to the same result."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rulebound as rb


@pytest.fixture(params=["filter", "rules"])
def model(request):
    model = rb.DisjunctiveModel(3)
    y, limit = model.outputs, model.parameter("limit")
    model.add(model.parameter("A", (4, 3)) @ y <= model.parameter("b", 4), name="rows")
    model.add(y.sum() <= limit)
    if request.param == "rules":
        model.add(rb.implies(limit <= 0.1, y[0] >= 0.01))
    return model


def batch(count, dtype=np.float64):
    rng = np.random.default_rng(0)
    given = {"b": rng.uniform(0.1, 1, (count, 4)), "A": rng.normal(size=(count, 4, 3)), "limit": np.full(count, 0.1)}
    return rng.normal(size=(count, 3)).astype(dtype), {name: value.astype(dtype) for name, value in given.items()}


def pick(given, index):
    return {name: value[index] for name, value in given.items()}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_it_equals_the_batch(model, dtype):
    x, given = batch(8, dtype)
    x[1, 0], given["b"][2, 0], given["A"][3], given["b"][3] = np.nan, np.inf, 0, -1
    whole = rb.project(model, x, **given)
    for index in (*range(8), slice(0, 1), slice(3, 4)):
        own = {name: np.array(value, order="F") for name, value in pick(given, index).items()}
        for one in (rb.project(model, x[index], **own), rb.project(model, x[index], **own | {"limit": dtype(0.1)})):
            assert one.y.dtype == dtype and isinstance(one.status, rb.Status) == isinstance(index, int)
            for result in (one, pickle.loads(pickle.dumps(one))):
                for field in ("y", "status", "distance", "choices"):
                    np.testing.assert_array_equal(getattr(result, field), getattr(whole, field)[index])


def test_a_python_number_beside_float32_stays_exact():
    model = rb.DisjunctiveModel(1)
    model.add(rb.implies(model.parameter("p") <= 0.1, model.outputs[0] >= model.parameter("least")))
    layer, x = rb.DisjunctiveProjectionLayer(model), np.zeros((2, 1), np.float32)
    for p, expected in [(0.1, 1), (0.1 + 1e-12, 0)]:
        for some in (x, x[0]):
            assert (rb.project(model, some, p=p, least=np.float32(1)).y == expected).all()
            assert (layer(torch.tensor(some), p=p, least=torch.tensor(1.0)) == expected).all()


def test_a_result_keeps_its_own_numbers(model):
    x, given = batch(2)
    first, expected = rb.project(model, x[0], **pick(given, 0)), rb.project(model, x, **given)
    rb.project(model, x[1], **pick(given, 1))
    assert np.array_equal(first.y, expected.y[0])
    x[:] = given["A"][:] = first.y[:] = 0
    assert first.distance == expected.distance[0]
    np.testing.assert_allclose(first.dual("rows"), expected.dual("rows")[0])


def test_mistakes_get_their_messages(model):
    x, given = batch(1)
    for change, message in [({"c": 1.0}, "unknown"), ({"b": np.ones(1)}, "shape"), ({"b": np.full(4, "1")}, "real")]:
        with pytest.raises(rb.ModelError, match=message):
            rb.project(model, x[0], **pick(given, 0) | change)
    with pytest.raises(rb.ModelError, match="missing"):
        rb.project(model, x[0], limit=1.0)


def test_threads_share_a_model(model):
    x, given = batch(400)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda b: rb.project(model, x[b], **pick(given, b)).y, range(400)))
    np.testing.assert_array_equal(found, rb.project(model, x, **given).y)


@pytest.mark.parametrize("index", [0, slice(0, 1)], ids=str)
def test_the_layers_gradients(model, index):
    x, given = batch(2)
    layer, tensors = rb.DisjunctiveProjectionLayer(model, leak=0.2), [torch.tensor(v) for v in (3 * x, given["b"])]
    a = torch.tensor(given["A"])

    def one(x, b):
        return layer(x, b=b, A=a[index] * x.sum(), limit=0.1)

    own = tuple(value[index] for value in tensors)
    expected = torch.func.jacrev(one, (0, 1))(*own)
    for vectorize in (False, True):
        torch.testing.assert_close(torch.autograd.functional.jacobian(one, own, vectorize=vectorize), expected)
    x = own[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(one(x, own[1]).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="twice"):
        gradient.sum().backward()
