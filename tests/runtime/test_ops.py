import runpy
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, vmap

from rulebound._runtime import ops

calls = []


def _forward(inputs, power):
    x, w = (tensor.numpy() for tensor in inputs)
    calls.append(x.shape)
    if np.isnan(x).any():
        raise ValueError("not a number")
    if (x > 100).any():
        warnings.warn("large", stacklevel=1)
    return torch.from_numpy(np.ascontiguousarray(x**power * w)), torch.from_numpy(x.argmax(1))


def _backward(grads, inputs, outputs, power, needed):
    g, x, w = (tensor.numpy() for tensor in (*grads, *inputs))
    gradients = g * power * x ** (power - 1) * w, (g * x**power).sum(0)
    return [torch.from_numpy(value) if need else None for value, need in zip(gradients, needed, strict=True)]


def _fake(inputs, power):
    return inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(inputs[0].shape[0], dtype=torch.int64)


scaled_power = ops.define("test_scaled_power", _forward, _backward, _fake, per_sample=1)


def ours(x, w):
    return scaled_power([x, w], 3)[0]


def plain(x, w):
    return x**3 * w


def sample(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


def test_autograd_matches_finite_differences():
    x, w = sample(4, 3).requires_grad_(), sample(3).requires_grad_()
    assert torch.autograd.gradcheck(ours, (x, w))
    assert scaled_power([x, w], 3)[1].tolist() == x.argmax(1).tolist()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, w: grad(lambda x, w: f(x, w).sum(), (0, 1))(x[0], w),
        lambda f, x, w: vmap(f, (1, None))(x, w),
        lambda f, x, w: vmap(f, (None, 0))(x[0], x[1]),
        lambda f, x, w: jacrev(f, (0, 1))(x[0], w),
        lambda f, x, w: jacrev(f)(x[0], w),
        lambda f, x, w: vmap(jacrev(f), (0, None))(x, w),
        lambda f, x, w: vmap(grad(lambda x, w: f(x, w).square().sum(), (0, 1)), (0, None))(x, w),
        lambda f, x, w: grad(lambda w: vmap(f, (0, None))(x, w).square().sum())(w),
        lambda f, x, w: torch.autograd.functional.jacobian(f, (x[0], w), vectorize=True),
    ],
)
def test_transforms_match_the_plain_formula(transform):
    x, w = sample(2, 4, 3), sample(3)
    torch.testing.assert_close(transform(ours, x, w), transform(plain, x, w))


def test_vmap_over_samples_is_one_call():
    calls.clear()
    vmap(ours, (0, None))(sample(5, 4, 3), sample(3))
    assert calls == [(20, 3)]


def test_compiled_graph_keeps_gradients_errors_and_warnings():
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x, w = sample(3, 4).T.requires_grad_(), sample(3).requires_grad_()
    found, expected = (torch.autograd.grad(f(x, w).square().sum(), (x, w)) for f in (compiled, plain))
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, w), plain(x, w))
        with pytest.raises(ValueError, match="not a number"):
            compiled(x * torch.nan, w)
        with pytest.warns(UserWarning, match="large"):
            compiled(x + 200, w)


def test_transforms_compile():
    def per_sample_gradients(f):
        return vmap(grad(lambda x, w: f(x, w).sum(), 1), (0, None))

    x, w = sample(2, 4, 3), sample(3)
    compiled = torch.compile(per_sample_gradients(ours), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, w), per_sample_gradients(plain)(x, w))


def test_forward_mode_and_second_derivatives_raise():
    x, w = sample(4, 3), sample(3)
    with pytest.raises(NotImplementedError):
        jacfwd(ours)(x, w)
    with pytest.raises(NotImplementedError), torch.no_grad(), forward_ad.dual_level():
        ours(forward_ad.make_dual(x, torch.ones_like(x)), w)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jacrev(jacrev(ours))(x, w)
    (first,) = torch.autograd.grad(ours(x.requires_grad_(), w).sum(), x, create_graph=True)
    torch.testing.assert_close(first, 3 * x**2 * w)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        first.sum().backward()


def test_meta_tensors_get_shapes():
    assert ours(torch.empty(4, 3, device="meta"), torch.empty(3, device="meta")).shape == (4, 3)


def test_the_installed_torch_has_every_shortcut():
    assert ops._CAN_SKIP_DISPATCHER and ops._HAS_OLDER_VMAP
    assert ours(sample(4, 3).requires_grad_(), sample(3)).grad_fn.name() == "test_scaled_power_backward"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C, "_get_tracing_state"),
        (torch._C, "_has_storage"),
        (forward_ad, "_current_level"),
        (torch, "_add_batch_dim"),
    ],
)
def test_operators_work_without_a_private_name_of_torch(monkeypatch, owner, name):
    with monkeypatch.context() as patch:  # Torch itself needs the name back.
        patch.delattr(owner, name)
        module = runpy.run_path(ops.__file__)
    assert not (module["_CAN_SKIP_DISPATCHER"] and module["_HAS_OLDER_VMAP"])
    op = module["define"](f"test_without{name}", _forward, _backward, _fake, per_sample=1)
    x, w = sample(4, 3).requires_grad_(), sample(3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, w: op([x, w], 3)[0], (x, w))
    torch.testing.assert_close(jacrev(lambda x: op([x, w], 3)[0])(x), jacrev(plain)(x, w))


def test_compiling_works_without_the_private_name_of_dynamo(monkeypatch):
    compiled = torch.compile(lambda x, w: 2 * ours(x, w), backend="aot_eager")
    monkeypatch.setattr(ops, "hasattr", lambda owner, name: False, raising=False)  # Dynamo itself needs the name.
    x, w = sample(4, 3).requires_grad_(), sample(3)
    torch.testing.assert_close(torch.autograd.grad(compiled(x, w).sum(), x)[0], 6 * x**2 * w)
