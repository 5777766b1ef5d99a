"""A layer's model travels as checked data: through `torch.export`, AOTInductor, `torch.compile` and pickles."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound.projection.export import text

# Trying out vector instructions and precompiling headers take most of a first build, and concern only torch's own code.
QUICK_BUILD = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
NEW_PROCESS = """
import sys, torch
import rulebound.operators
for name, (args, keywords, expected) in torch.load("cases.pt").items():
    load = torch._inductor.aoti_load_package if name == "package" else lambda file: torch.export.load(file).module()
    torch.testing.assert_close(load(f"{name}.pt2")(*args, **keywords), expected)
"""


def rules(size=3, least=0.3):
    model = rb.DisjunctiveModel([f'"é\\\n{k}' for k in range(size)])
    model.set_bounds(0, 1)
    model.add(model.outputs @ model.parameter("price", size) <= rb.sqrt(model.parameter("budget")))
    model.add([(x == 0) | (x >= least) for x in model.outputs])
    return model


def inputs(count, size=3):
    return (torch.rand(count, size),), {"price": 0.5 + torch.rand(count, size), "budget": torch.rand(count)}


def with_variable():
    model = rb.DisjunctiveModel(3)
    spare = model.variable("spare", lower=0)
    model.add(model.outputs @ model.parameter("price", 3) + spare == model.parameter("budget"))
    return model


def with_objective():
    model = rb.DisjunctiveModel(3)
    model.add(model.outputs.sum() == model.parameter("budget"))
    model.minimize(model.outputs @ model.outputs + model.parameter("price", 3) @ model.outputs)
    return model


class Outer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight = layer, nn.Parameter(torch.tensor(1.5))

    def forward(self, x, price, budget):
        if isinstance(self.layer, rb.OptimizationLayer):
            return self.layer(price=price * x * self.weight, budget=budget)
        return self.layer(x * self.weight, price=price, budget=budget)


def export(module, strict=False):
    batch = {0: torch.export.Dim("batch")}
    shapes = {"x": batch, "price": batch, "budget": batch}
    return torch.export.export(module, *inputs(4), dynamic_shapes=shapes, strict=strict)


def gradients(module, args, keywords):
    x, price = args[0].clone().requires_grad_(), keywords["price"].clone().requires_grad_()
    y = module(x, **keywords | {"price": price})
    return y, torch.autograd.grad((y * torch.arange(y.shape[-1])).sum(), (x, price))


LAYERS = {
    "exact": lambda: rb.DisjunctiveProjectionLayer(rules(), leak=0.1),
    "hull": lambda: rb.DisjunctiveProjectionLayer(rules(), formulation="cnf"),
    "variable": lambda: rb.DisjunctiveProjectionLayer(with_variable()),
    "objective": lambda: rb.OptimizationLayer(with_objective()),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_an_exported_program_gives_the_layers_answers_and_gradients(kind, strict):
    module = Outer(LAYERS[kind]())
    program = export(module, strict).run_decompositions().module()
    for given in (inputs(1), inputs(7)):
        torch.testing.assert_close(gradients(program, *given), gradients(module, *given))


def test_programs_and_packages_run_in_a_new_process(tmp_path):
    cases = {}
    for name in ("exact", "objective", *["package"] * bool(shutil.which("g++"))):
        module, given = Outer(LAYERS.get(name, LAYERS["exact"])()), inputs(6)
        if name == "package":
            path = str(tmp_path / "package.pt2")
            torch._inductor.aoti_compile_and_package(export(module), package_path=path, inductor_configs=QUICK_BUILD)
        else:
            torch.export.save(export(module), tmp_path / f"{name}.pt2")
        cases[name] = *given, module(*given[0], **given[1]).detach()
    torch.save(cases, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", NEW_PROCESS], cwd=tmp_path, check=True)


def test_a_bare_layer_exports_with_shared_parameters_and_raises_as_ever():
    layer, x = rb.DisjunctiveProjectionLayer(rules()), torch.rand(2, 5, 3, dtype=torch.float64)
    given = {"price": torch.ones(3), "budget": 0.8}
    program = torch.export.export(layer, (x,), given).module()
    assert torch.equal(program(x, **given), layer(x, **given))
    with pytest.raises(rb.InvalidInputError):
        program(x * torch.nan, **given)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("shared", [(), ("price",), ("price", "budget")])
def test_a_bare_layer_exports_with_a_dynamic_batch_whatever_the_samples_share(shared, strict):
    def case(count):
        args, given = inputs(count)
        return args, {name: given[name][0] if name in shared else given[name] for name in ("budget", "price")}

    layer, batch = rb.DisjunctiveProjectionLayer(rules()), {0: torch.export.Dim("batch")}
    shapes = {"yhat": batch, "price": batch, "budget": batch} | dict.fromkeys(shared)
    program = torch.export.export(layer, *case(4), dynamic_shapes=shapes, strict=strict).module()
    for args, given in map(case, (1, 3, 7)):
        torch.testing.assert_close(gradients(program, args, given), gradients(layer, args, given))


@pytest.mark.parametrize("strict", [False, True])
def test_each_layer_of_a_program_keeps_its_model(strict):
    module = Outer(nn.ModuleList(rb.DisjunctiveProjectionLayer(rules(3, least)) for least in (0.2, 0.5, 0.8)))
    module.forward = lambda x, price, budget: [layer(x, price=price, budget=budget) for layer in module.layer]
    args, given = inputs(20)
    torch.testing.assert_close(export(module, strict).module()(*args, **given), module(*args, **given))


def test_an_exported_program_can_be_mapped():
    module, x, (_, given) = Outer(LAYERS["exact"]()), torch.rand(5, 2, 3), inputs(5)
    program = export(module).module()
    found = torch.vmap(lambda part: program(part, **given), in_dims=1)(x)
    torch.testing.assert_close(found, torch.stack([module(part, **given) for part in x.unbind(1)]))


def test_a_strict_export_refuses_an_array_whose_numbers_it_would_lose():
    module, price = Outer(rb.DisjunctiveProjectionLayer(rules())), np.ones(3)
    module.forward = lambda x: module.layer(x, price=price, budget=0.5)
    with pytest.raises(Exception, match="pass the parameter as a tensor"):
        torch.export.export(module, inputs(4)[0], strict=True)


def test_what_would_not_travel_is_refused():
    module = Outer(rb.DisjunctiveProjectionLayer(rules()))
    module.layer.forward = lambda x, **given: rb.project(rules(), x, **given).y
    with pytest.raises(rb.ModelError, match="Call a layer"):
        export(module)


@pytest.mark.parametrize("wrap", [lambda layer: layer, Outer], ids=["bare", "inside a module"])
def test_any_number_of_layers_compile(wrap):
    torch.compiler.reset()
    for k in range(20):
        size = 1 + k % 11
        module, given = wrap(rb.DisjunctiveProjectionLayer(rules(size, 0.1 + k / 40))), inputs(5, size)
        compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(gradients(compiled, *given), gradients(module, *given))


def test_any_number_of_layers_compile_whatever_their_parameters_are_called():
    torch.compiler.reset()
    for name in ["input", "lambda", "two words", "parameters", *"abcdef"]:
        model = rb.DisjunctiveModel(2)
        model.add(model.outputs.sum() <= model.parameter(name))
        compiled = torch.compile(rb.DisjunctiveProjectionLayer(model), fullgraph=True, backend="eager")
        assert compiled(torch.ones(2), **{name: torch.tensor(1.0)}).tolist() == pytest.approx([0.5, 0.5])
        model.minimize((model.outputs - 1) @ (model.outputs - 1))
        compiled = torch.compile(rb.OptimizationLayer(model), fullgraph=True, backend="eager")
        assert compiled(**{name: torch.tensor(1.0)}).tolist() == pytest.approx([0.5, 0.5])


def test_a_compiled_layer_takes_arrays_and_floats_that_change():
    torch.compiler.reset()
    layer, x = rb.DisjunctiveProjectionLayer(rules()), torch.rand(4, 3, dtype=torch.float64)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for k in range(12):
        given = {"price": np.full(3, 1 + k / 7, np.float32), "budget": 0.1 + k / 30}
        assert torch.equal(compiled(x, **given), layer(x, **given))


def test_a_compiled_backward_pass_outlives_its_layer():
    torch.compiler.reset()
    layer, ((x,), given) = rb.DisjunctiveProjectionLayer(rules()), inputs(4)
    expected = torch.autograd.grad(layer(x.requires_grad_(), **given).sum(), x)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, **given)
    del layer
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


@pytest.mark.parametrize("kind", ["variable", "objective"])
def test_other_layers_compile(kind):
    torch.compiler.reset()
    with torch.inference_mode():
        layer = LAYERS[kind]()
    module, given = Outer(layer), inputs(5)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, *given), gradients(module, *given))


def test_the_operator_refuses_damaged_text_and_other_shapes():
    stored = text.write_text(rules(least=0.25).projector(rb.Options()))
    given = [torch.rand(2, 3), torch.rand(2, 3), torch.rand(2)]
    for damaged in (stored[:-8], stored[:200] + stored[200:].swapcase(), "", "rulebound:é"):
        with pytest.raises(rb.ModelError, match="damaged"):
            torch.ops.rulebound.layer(given, damaged, False)
    for wrong in (given[:2], [torch.rand(2, 4), *given[1:]], [*given[:2], torch.rand(3)]):
        with pytest.raises(rb.ModelError, match="shapes"):
            torch.ops.rulebound.layer(wrong, stored, False)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("junk", [None, -1, 10**9, "__import__('os')", float("nan"), [], {}], ids=repr)
def test_a_damaged_pickle_is_refused_or_is_another_model(junk):
    """Whichever field is replaced, loading raises `ModelError`, or gives a layer whose answers obey its own model."""
    state, refused = (
        pickle.loads(pickle.dumps(rb.DisjunctiveProjectionLayer(rules(2), on_failure="nan"))).__getstate__(),
        0,
    )
    paths = list(places(state["projection"]))[1:]
    for path in paths:
        field = damaged = copy.deepcopy(state["projection"])
        for key in path[:-1]:
            field = field[key]
        field[path[-1]], layer = junk, object.__new__(rb.DisjunctiveProjectionLayer)
        try:
            layer.__setstate__(state | {"projection": damaged})
            result = layer.project([0.9, 0.8], price=[1.0, 2.0], budget=1.0)
        except rb.ModelError:
            refused += 1
            continue
        model = object.__new__(rb.DisjunctiveModel)
        model.__setstate__(damaged)
        assert not model.violation(result.y, price=[1.0, 2.0], budget=1.0) > 1e-6 or result.status > 1, path
    assert refused > len(paths) / 2
