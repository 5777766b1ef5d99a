import copy
import io
import pickle

import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import multistage as ms
from rulebound.multistage.policies.compiled import compile_policy
from tests.multistage.small_problems import CASES


@pytest.fixture(params=[{"hidden": ()}, {}, {"memory": "lstm"}])
def made(request):
    problem = CASES["cascade"].problem()
    policy = ms.TargetPolicy(problem, **request.param)
    nn.init.normal_(policy.head.weight, std=0.05)
    return problem, policy, request.param


def test_any_leading_shape_and_dtype(made):
    _, policy, _ = made
    inputs = 20 * torch.rand(4, 3, 2, dtype=torch.float64).transpose(0, 2)
    whole, _ = policy(inputs, 1, None)
    torch.testing.assert_close(policy(inputs[1, 2], 1, None)[0], whole[1, 2])
    torch.testing.assert_close(policy(inputs.float(), 1, None)[0], whole.float())
    torch.testing.assert_close(policy.float()(inputs, 1, None)[0], whole, rtol=1e-4, atol=1e-4)
    assert policy(inputs[:0], 1, None)[0].shape == (0, 3, 2)
    for wrong in [(inputs[..., :3], 0), (inputs, 4)]:
        with pytest.raises(rb.ModelError, match="built for another problem"):
            policy(*wrong, None)


def test_copies_and_stored_weights_decide_alike(made):
    problem, policy, options = made
    policy.expect_risk()
    other = CASES["cascade"]._replace(initial=[1, 1], outcomes=[[[0, 0], [9, 9]]] * 4).problem()
    loaded, file = ms.TargetPolicy(other, **options), io.BytesIO()
    torch.save(policy.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    scenarios = problem.sample(5, seed=0)
    expected = ms.rollout(problem, policy, scenarios).targets
    for twin in (loaded, copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert torch.equal(ms.rollout(problem, twin, scenarios).targets, expected)


def test_targets_stay_within_bounds_and_never_see_the_future(made):
    problem, policy, _ = made
    nn.init.normal_(policy.head.weight, std=0.5)
    scenarios = problem.sample(40, seed=0)
    path = ms.rollout(problem, policy, scenarios)
    assert not torch.equal(path.proposals, path.targets)
    assert path.targets.min() >= 0 and torch.all(path.targets <= torch.tensor([60, 25]))
    scenarios[:, 2:] += 1
    assert torch.equal(ms.rollout(problem, policy, scenarios).states[:, :3], path.states[:, :3])


def test_without_hidden_layers_the_rule_is_linear():
    policy = ms.TargetPolicy(CASES["cascade"].problem(), hidden=())
    nn.init.normal_(policy.head.weight)
    first, second = torch.rand(2, 4, dtype=torch.float64)
    torch.testing.assert_close(policy(first, 2)[0] + policy(second, 2)[0], 2 * policy((first + second) / 2, 2)[0])


def test_an_lstm_learns_what_only_the_past_tells():
    """The first stage's hint is the last stage's demand, and stock can be bought only in between."""
    stages = [ms.Stage() for _ in range(3)]
    for t, stage in enumerate(stages):
        stock, w = stage.state("stock", lower=0, upper=10 * (t == 1)), stage.uncertainty("w")
        stage.minimize(stock.outgoing + (3 * rb.maximum(w - stock.incoming, 0) if t == 2 else 0))
    paths = [[[2], [0], [2]], [[8], [0], [8]]]
    problem, costs = ms.Problem(stages, [0], ms.TrajectorySampler(paths)), []
    for memory in (None, "lstm"):
        policy = ms.TargetPolicy(problem, hidden=(16,), memory=memory)
        ms.train(problem, policy, num_batches=150, batch_size=4)
        costs.append(ms.evaluate(problem, policy, paths).cost)
    assert costs == pytest.approx([8, 5], rel=0.02)


class InTorch(ms.TargetPolicy):
    """A subclass never runs as kernels."""


@pytest.mark.parametrize("hidden", [(), (5,), (64, 7, 9)])
@pytest.mark.parametrize("is_risk_averse", [False, True])
def test_the_kernels_give_the_values_and_gradients_of_torch(hidden, is_risk_averse):
    problem = CASES["cascade"].problem(discount=0.9)
    fast, plain = ms.TargetPolicy(problem, hidden), InTorch(problem, hidden)
    nn.init.normal_(fast.head.weight, std=0.2)
    if hidden:
        fast.layers[0].bias.data[:2] = torch.tensor([-70.0, 900.0])
        fast.layers[-1].weight.data[:, 1] *= 1e-3
    fast.risk_averse.fill_(is_risk_averse)
    plain.load_state_dict(fast.state_dict())
    assert compile_policy(fast, problem, gradient=True) and not compile_policy(plain, problem, gradient=False)

    def outcome(policy, first):
        path = ms.rollout(problem, policy, problem.sample(11, 0)[:, first:], first_stage=first, initial_state=[30, 9])
        loss = path.objective.sum() + path.proposals.square().sum() + path.value("flow").square().sum()
        return path.states, path.proposals, torch.autograd.grad(loss, list(policy.parameters()))

    for first in (0, 1):
        torch.testing.assert_close(outcome(fast, first), outcome(plain, first), rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: nn.init.normal_(policy.head.bias),
        lambda policy: setattr(policy.head, "bias", nn.Parameter(torch.ones(2, dtype=torch.float64))),
        lambda policy: setattr(policy.head.bias, "data", torch.ones(2, dtype=torch.float64)),
        lambda policy: policy.head.register_forward_hook(lambda module, inputs, output: output - 1),
        lambda policy: nn.init.normal_(policy.float().head.bias),
    ],
)
def test_a_controller_follows_changes_to_its_policy(change):
    problem = CASES["cascade"].problem()
    controller = ms.Controller(problem, policy := ms.TargetPolicy(problem))
    before = controller.step([12, 4])["volume"]
    change(policy)
    controller.reset()
    inputs = torch.tensor([[12, 4, 30, 10]], dtype=policy.mean.dtype)
    expected = policy.restrict(policy(inputs)[0], inputs, 0).detach().double()
    assert (controller.step([12, 4])["volume"] != before).any()
    torch.testing.assert_close(torch.from_numpy(controller.subproblem.targets), expected)
