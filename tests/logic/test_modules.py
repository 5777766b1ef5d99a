"""Gate networks are ordinary torch modules."""

import copy
import gc
import io
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.nn.utils import parametrize

from rulebound import ModelError, logic
from rulebound._runtime import team
from tests.logic.helpers import assert_matches_reference, random_conv_net, random_net, reference

MODELS = {  # With the width of their input.
    "layer": lambda: (logic.OriginalParametrizationLayer(9, 13, "gaussian"), 13),
    "net": lambda: (random_net(), 13),
    "encoded": lambda: (random_net(encoder=logic.ThermometerEncoder.fit(torch.randn(40, 13), 3)), 13),
    "sequential": lambda: (nn.Sequential(*random_net(encoder=logic.ThermometerEncoder([[-1, 0.5]] * 13)).steps()), 13),
    "learned": lambda: (random_net(inputs=4, wiring="learned"), 13),
    "conv": lambda: (logic.ConvLogicNet((1, 4, 5), [3], [12], 3, init="gaussian"), 20),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@every_model
@pytest.mark.parametrize("batch", [(), (0,), (2, 3), (2, 0, 3)])
def test_any_batch_shape(make, batch):
    model, width = make()
    x = torch.rand(*batch, width)
    flat = model(x.reshape(-1, width))
    torch.testing.assert_close(model(x), flat.reshape(*batch, flat.shape[1]))
    assert all(gradient.any() == bool(x.numel()) for gradient in gradients(model, x))


@every_model
def test_output_has_the_dtype_of_the_input(make):
    model, width = make()
    x = torch.rand(20, width).round()
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        torch.testing.assert_close(model(x.to(dtype)), model(x).to(dtype), atol=0.05, rtol=0)
    for dtype in (torch.bool, torch.uint8, torch.int64):
        torch.testing.assert_close(model(x.to(dtype)), model(x))
    with torch.autocast("cpu"):
        found = model(x)
    with torch.inference_mode():
        assert torch.equal(found, model.eval()(x))
    assert model.to("meta")(x.to("meta")).shape == found.shape


@every_model
def test_copies_and_checkpoints_give_the_same_outputs(make):
    (model, width), (fresh, _), file = make(), make(), io.BytesIO()
    x = torch.rand(5, width)
    expected = model(x)
    torch.save(model.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), expected)


@pytest.mark.parametrize(("other", "message"), [({"parametrization": "op"}, "OP 16"), ({"features": 99}, "has 13")])
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(other, message):
    net = random_net(encoder=logic.ThermometerEncoder([0.3]))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ModelError, match=message):
        net.load_state_dict(random_net(encoder=logic.ThermometerEncoder([0.6]), **other).state_dict(), strict=False)
    torch.testing.assert_close(net.state_dict(), before)


@every_model
def test_compiles_to_one_graph(make):
    torch.compiler.reset()
    model, width = make()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for batch in (5, 18):
        x = torch.rand(batch, width)
        torch.testing.assert_close(compiled(x), model(x))
        torch.testing.assert_close(gradients(compiled, x), gradients(model, x))


def test_compiled_network_keeps_its_checks_and_follows_straight_through():
    net, x = random_conv_net(), torch.randint(256, (4, 2, 7, 6)).float()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for net.straight_through in (False, True):
            torch.testing.assert_close(compiled(x), net(x))
        torch.testing.assert_close(logic.to_circuit(compiled).scores(x), net(x))
        with pytest.raises(ModelError, match="unscaled"):
            compiled(x / 255)


@every_model
def test_per_sample_gradients(make):
    model, width = make()
    x, weights = torch.rand(3, width), dict(model.named_parameters())
    found = vmap(grad(lambda w, x: functional_call(model, w, x).square().sum()), (None, 0))(weights, x)
    expected = [torch.stack(parts) for parts in zip(*(gradients(model, sample) for sample in x), strict=True)]
    torch.testing.assert_close(list(found.values()), expected)
    torch.testing.assert_close(vmap(model)(x), model(x))


def test_jacobians_and_ensembles():
    nets, x = [random_net().double() for _ in range(3)], torch.rand(2, 13, dtype=torch.float64)
    torch.testing.assert_close(jacrev(nets[0])(x), jacrev(lambda x: reference(nets[0], x))(x))
    found = vmap(lambda state: functional_call(nets[0], state, x))(stack_module_state(nets))
    torch.testing.assert_close(found, torch.stack([net(x) for net in nets]))
    for transform in (jacfwd(nets[0]), jacrev(jacrev(nets[0]))):
        with pytest.raises(NotImplementedError):
            transform(x)


def test_hooks_subclasses_and_parametrizations_take_effect():
    class Inverted(logic.InputWiseGateLayer):
        def forward(self, x):
            return 1 - super().forward(x)

    net, x, seen = random_net(), torch.rand(4, 13), []
    for register in (net.layers[1].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, inputs, output: seen.append(module)):
            assert_matches_reference(net, x)
        assert net.layers[1] in seen
        seen.clear()
    parametrize.register_parametrization(net.layers[0], "weight", nn.Tanh())
    assert_matches_reference(net, x)
    net.layers[2] = Inverted(36, 37)
    torch.testing.assert_close(net(x), nn.Sequential(*net.layers, net.head)(x))
    with pytest.raises(ModelError, match="Inverted has no circuit"):
        logic.to_circuit(net)


def test_output_may_be_changed_in_place_and_differentiated_twice_over():
    layer, x = logic.InputWiseGateLayer(9, 13), torch.rand(20, 13)
    y = layer(x).mul_(2)
    random_net()(x).sum().backward()  # Reuses the working memory.
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    torch.testing.assert_close(layer.weight.grad, 4 * torch.autograd.grad(reference(layer, x).sum(), layer.weight)[0])


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("kind", ["iwp", "op"])
def test_a_sample_depends_on_neither_batch_nor_threads(set_threads, monkeypatch, openmp, kind):
    if not openmp:
        monkeypatch.setattr(team, "_openmp", team._NO_OPENMP)
    net, x = random_net(13, [3001, 1500], parametrization=kind), torch.rand(99, 13, requires_grad=True)
    set_threads(1)
    alone = torch.stack([net(sample) for sample in x[::7]])
    for threads in (2, 3):
        set_threads(threads)
        assert torch.equal(net(x)[::7], alone)
        assert_matches_reference(net, x)
        torch.testing.assert_close(gradients(net, x), gradients(net, x), rtol=0, atol=0)
        assert torch.get_num_threads() == threads


def test_concurrent_callers():
    net, batches = random_net(13, [3000, 1500]), [torch.rand(40 + index, 13) for index in range(12)]
    circuit = logic.to_circuit(net)

    def work(x):
        return gradients(net, x), circuit.counts(x.round().repeat(30, 1))

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, batches)), list(map(work, batches)))


class Scored(torch.utils.data.Dataset):
    def __init__(self):
        self.net, self.x = random_net(13, [3000, 1500]).requires_grad_(False), torch.rand(2, 600, 13).round()
        self.circuit = logic.to_circuit(self.net)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.net(self.x[index]), self.circuit.counts(self.x[index])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_data_loader_workers(set_threads):
    set_threads(2)
    data = Scored()
    expected = [data[0], data[1]]
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context="fork", timeout=300)
    torch.testing.assert_close(list(loader), expected)


def _one_rank(rank, folder, x):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(rank)  # DDP must replace the second rank's wiring and thresholds too.
    net, _ = MODELS["encoded"]()
    parallel = nn.parallel.DistributedDataParallel(net)
    for half in x[rank].chunk(2):
        parallel(half).square().sum().backward()
    torch.save([weight.grad for weight in net.parameters()], folder / f"{rank}.pt")
    distributed.barrier()
    os._exit(0)  # Gloo's destructor can deadlock on the GIL.


def test_two_ranks_reproduce_one_process(tmp_path):
    (net, _), x = MODELS["encoded"](), torch.randn(2, 20, 13)
    expected = [gradient / 2 for gradient in gradients(net, x)]
    torch.multiprocessing.start_processes(_one_rank, (tmp_path, x), 2, start_method="fork")
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_autograd_keeps_no_activations_and_calls_leave_nothing_behind():
    net, x, saved = random_net(13, [600] * 3), torch.rand(500, 13), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        net(x)
    assert set(saved) <= {tensor.data_ptr() for tensor in (x, *net.state_dict().values())}
    circuit, bits = logic.to_circuit(net), x[:2].round()

    def memory_after(calls):
        for _ in range(calls):
            gradients(net, bits), circuit.predict(bits)
        gc.collect()  # Also empties Python's free lists, which, like its cache of attribute names, fill slowly.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    memory_after(1)
    tracemalloc.start()
    try:
        before = memory_after(50)
        assert memory_after(500) - before < 500 * 16  # Less than the smallest object for each call.
    finally:
        tracemalloc.stop()
