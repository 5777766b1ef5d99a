"""The layer as an ordinary module, and its failures."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from tests.projection.test_search import endless_model

OPTIONS = [{}, {"formulation": "cnf"}]


@pytest.fixture
def model():
    model = rb.DisjunctiveModel(3)
    model.set_bounds(0, 1)
    y = model.outputs
    model.add(y.sum() == rb.sqrt(model.parameter("demand") ** 2), name="balance")
    model.add([(x == 0) | (x >= 0.3) for x in y], name="on")
    return model


@pytest.fixture(params=OPTIONS, ids=str)
def layer(model, request):
    return rb.DisjunctiveProjectionLayer(model, **request.param)


def inputs(*batch, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(*batch, 3, generator=generator, dtype=dtype), 0.5 + torch.rand(batch, generator=generator)


def gradients(call, x, demand):
    x, demand = x.clone().requires_grad_(), demand.clone().requires_grad_()
    out = call(x, demand=demand)
    return out, *torch.autograd.grad((out * torch.arange(1, 4)).square().sum(), (x, demand))


@pytest.mark.parametrize("batch", [(), (0,), (1,), (5,), (2, 3), (2, 0, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_batch_shape(layer, batch, dtype):
    x, demand = inputs(*batch, dtype=dtype)
    out, to_x, to_demand = gradients(layer, x, demand)
    assert out.shape == to_x.shape == x.shape and out.dtype == dtype and to_demand.shape == batch
    for index in np.ndindex(batch):
        torch.testing.assert_close(out[index], layer(x[index], demand=demand[index]), rtol=0, atol=0)
    torch.testing.assert_close(out.sum(-1), demand.to(dtype))


def test_strides_and_ways_to_pass_a_parameter(layer):
    x, demand = inputs(3)
    expected = layer(x, demand=demand)
    for value in (demand[:, None], demand.numpy(), demand.tolist(), demand.repeat_interleave(2)[::2]):
        torch.testing.assert_close(layer(x.T.contiguous().T, demand=value), expected)
    torch.testing.assert_close(layer(x, demand=0.7), layer(x, demand=torch.full((3,), 0.7, dtype=torch.float64)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_answered_in_float32(model, dtype):
    net = rb.constrained_model(nn.Linear(3, 3), model, leak=0.1)
    with torch.autocast("cpu", dtype):
        out = net(inputs(8, dtype=torch.float32)[0], demand=torch.tensor(1.25, dtype=dtype))
    out.square().sum().backward()
    assert out.dtype == torch.float32 and net.backbone.weight.grad.any()
    assert model.violation(out, demand=1.25).max() < 1e-6


def test_copies_and_checkpoints(model, layer):
    x, demand = inputs(6)
    net = rb.ConstrainedModel(nn.Linear(3, 3).double(), layer)
    expected = net(x, demand=demand)
    model.set_bounds(upper=0.6)  # The layer keeps its snapshot.
    file = io.BytesIO()
    torch.save(net.state_dict(), file)
    restored = rb.ConstrainedModel(nn.Linear(3, 3).double(), layer)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (net, restored, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(other(x, demand=demand), expected)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.add(other.outputs[0] == other.parameter("demand") / 2)
        assert rb.project(other, x[0].numpy(), demand=1.0).y[0] == 0.5


def test_backward_outlives_the_layer_and_a_change_in_place(model):
    x = inputs(4)[0].requires_grad_()
    out = rb.DisjunctiveProjectionLayer(copy.deepcopy(model), leak=1)(x, demand=1.0)
    gc.collect()
    out.add_(1).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_compile(layer):
    torch.compiler.reset()
    compiled = torch.compile(pickle.loads(pickle.dumps(layer)), fullgraph=True, backend="aot_eager")
    for count in (4, 7):
        torch.testing.assert_close(gradients(compiled, *inputs(count)), gradients(layer, *inputs(count)))
    with pytest.raises(rb.InfeasibleError):
        compiled(inputs(7)[0], demand=torch.full((7,), 9.0))


def test_function_transforms(layer):
    x, demand = inputs(5)

    def one(x, demand):
        return layer(x, demand=demand)

    torch.testing.assert_close(torch.func.vmap(one)(x, demand), one(x, demand))
    jacobians = torch.func.vmap(torch.func.jacrev(one, (0, 1)))(x, demand)
    for k in range(5):
        expected = torch.autograd.functional.jacobian(one, (x[k], demand[k]))
        torch.testing.assert_close((jacobians[0][k], jacobians[1][k]), expected)
    with pytest.raises((NotImplementedError, RuntimeError)):
        torch.func.jvp(one, (x, demand), (x, demand))


def test_project_and_violation_inside_transforms(model):
    def loss(x, demand):
        return rb.project(model, x, demand=demand).y[..., 0].sum() + model.violation(x, demand=demand).sum()

    x, demand = inputs(5)
    expected = torch.autograd.functional.jacobian(lambda x: loss(x, demand), x)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x, demand), expected)
    torch.compiler.reset()
    torch.compile(loss, backend="aot_eager")(x.requires_grad_(), demand).backward()
    torch.testing.assert_close(x.grad, expected)


def test_data_loader_workers(layer):
    x, _ = inputs(4000)
    expected = layer(x, demand=1.0)  # Starts the thread pool before the fork.
    loader = torch.utils.data.DataLoader(
        x,
        2000,
        num_workers=2,
        collate_fn=lambda rows: layer(torch.stack(rows), demand=1.0),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert torch.equal(torch.cat(list(loader)), expected)


def train_on_rank(rank, address, net, x, demand):
    torch.distributed.init_process_group("gloo", f"file://{address}", rank=rank, world_size=2)
    expected = torch.autograd.grad(net(x, demand=demand).square().mean(), net.backbone.weight)[0]
    parallel = nn.parallel.DistributedDataParallel(net)
    parallel(x[rank::2], demand=demand[rank::2]).square().mean().backward()
    torch.distributed.barrier()
    torch.testing.assert_close(net.backbone.weight.grad, expected)
    torch.distributed.destroy_process_group()


def test_two_ranks_give_one_process_gradient(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    net = rb.constrained_model(nn.Linear(3, 3).double(), model)
    torch.multiprocessing.start_processes(train_on_rank, (tmp_path / "store", net, *inputs(8)), 2, start_method="fork")


def test_constrained_model_from_an_example():
    backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    before = copy.deepcopy(backbone.state_dict())
    net = rb.constrained_model(backbone, example_input=torch.ones(1, 3), rules=lambda m: m.add(m.outputs.sum() == 1))
    assert backbone.training and all(torch.equal(before[key], value) for key, value in backbone.state_dict().items())
    torch.testing.assert_close(net(torch.randn(5, 3)).sum(1), torch.ones(5))
    with pytest.raises(rb.ModelError, match=r"model\.add"):
        rb.constrained_model(backbone, example_input=torch.ones(1, 3), rules=lambda m: [m.outputs.sum() == 1])
    with pytest.raises(rb.ModelError, match="either"):
        rb.constrained_model(backbone)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_failed_samples_leave_the_others_unharmed(model, options):
    layer = rb.DisjunctiveProjectionLayer(model, on_failure="nan", leak=0.1, **options)
    x, demand = inputs(5)
    expected = gradients(layer, x, demand)
    x[1, 0], demand[2], demand[4] = torch.nan, 7.0, torch.inf
    out, to_x, to_demand = gradients(layer, x, demand)
    assert layer.project(x, demand=demand).status.tolist() == [0, 4, 2, 0, 4]
    assert out[[1, 2, 4]].isnan().all() and not to_x[[1, 2, 4]].any() and not to_demand[[1, 2, 4]].any()
    torch.testing.assert_close([part[[0, 3]] for part in (out, to_x, to_demand)], [part[[0, 3]] for part in expected])


def test_an_infeasible_sample_names_the_conflict(model):
    model.add(model.outputs[0] <= model.outputs[1] + 2, name="idle")
    layer, x = rb.DisjunctiveProjectionLayer(model), inputs(3)[0]
    with pytest.raises(rb.InfeasibleError) as caught:
        layer(x, demand=[1.0, 3.5, 1.0])
    text = str(caught.value)
    assert all(part in text for part in ("sample 1", "demand=3.5", '"balance"', "y[2] <= 1", 'on_failure="nan"'))
    assert "idle" not in text and "on[" not in text
    with pytest.raises(rb.InfeasibleError, match=r'(?s)"balance".*"on\[0\]".*"on\[2\]"') as caught:
        layer(x, demand=0.1)
    assert "bound" not in str(caught.value)


def test_other_failures_are_told_apart(model):
    with pytest.raises(rb.ModelError, match=r"sample 1 .*y\[2\] is nan"):
        rb.DisjunctiveProjectionLayer(model)(torch.tensor([[0, 0, 0], [0, 0, torch.nan]]), demand=1.0)
    with pytest.raises(rb.SolverError, match="max_nodes") as caught:
        rb.DisjunctiveProjectionLayer(endless_model(), max_nodes=5)(torch.zeros(16))
    assert not isinstance(caught.value, rb.InfeasibleError)
    roomy = endless_model()
    roomy.set_bounds(upper=100)
    with pytest.warns(RuntimeWarning, match="better point may exist"):
        out = rb.DisjunctiveProjectionLayer(roomy, max_nodes=5)(torch.linspace(0, 1, 16, dtype=torch.float64))
    assert roomy.violation(out) < 1e-9


def test_project_answers_in_kind(model):
    x, demand = inputs(4)
    tensors, arrays = (
        rb.project(model, x.requires_grad_(), demand=demand),
        rb.project(model, x.tolist(), demand=demand.numpy()),
    )
    assert tensors.y.requires_grad and isinstance(arrays.y, np.ndarray)
    for field in ("y", "status", "distance", "choices"):
        np.testing.assert_array_equal(getattr(tensors, field).detach(), getattr(arrays, field))
    assert rb.project(model, [0, 0, 1], demand=1).status is rb.Status.OPTIMAL
    assert rb.project(model, [0, 0, 1], demand=4).status is rb.Status.INFEASIBLE
    with pytest.raises(rb.InfeasibleError):
        rb.project(model, [0, 0, 1], demand=4, on_failure="raise")
