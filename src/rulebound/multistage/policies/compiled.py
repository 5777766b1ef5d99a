"""When a `TargetPolicy` may run as the kernels of `network.py`, in place of torch."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rulebound.multistage.policies.network import Network, Scales
from rulebound.multistage.policies.policy import policy_input_dim
from rulebound.multistage.policies.target_policy import Rule, TargetPolicy
from rulebound.multistage.problem import Problem

_MAX_COMPILED_WEIGHTS = 50_000  # Past this, torch's matrix products make up for its overhead.
_METHODS = {"forward", "restrict", "observe"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Compiled(NamedTuple):
    network: Network
    rule: Rule | None
    watch: "Watch"


_compiled: weakref.WeakKeyDictionary[TargetPolicy, Compiled] = weakref.WeakKeyDictionary()


def compile_policy(policy: Any, problem: Problem, *, gradient: bool) -> Compiled | None:
    """`policy` as kernels, if it is a `TargetPolicy` whose class, hooks, layers and dtype leave it just that."""
    if not isinstance(policy, TargetPolicy) or "numpy_rule" not in vars(type(policy)):
        return None
    if (gradient and type(policy) is not TargetPolicy) or policy.cell is not None or vars(policy).keys() & _METHODS:
        return None
    if (len(policy.mean), len(policy.step)) != (policy_input_dim(problem), problem.state_size):
        return None
    if policy not in _compiled or _compiled[policy].watch.has_changed():
        _compiled.pop(policy, None)
        network = _network(policy)
        rule = policy.numpy_rule() if network else None
        if network and (rule or type(policy) is TargetPolicy):
            _compiled[policy] = Compiled(network=network, rule=rule, watch=Watch(policy))
    return _compiled.get(policy)


def _network(policy: TargetPolicy) -> Network | None:
    layers: list[Any] = [*policy.layers, policy.head]
    if any(type(layer) is not nn.Linear or "forward" in vars(layer) for layer in layers) or any(_hooks(policy)):
        return None
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    buffers = [getattr(policy, name) for name in Scales._fields]
    if not all(buffer.is_cpu for buffer in policy.buffers()):
        return None
    if any(type(parameter) is not nn.Parameter for parameter in parameters) or any(b.requires_grad for b in buffers):
        return None
    if not all(
        tensor.is_cpu and tensor.dtype == torch.float64 and tensor.is_contiguous() for tensor in parameters + buffers
    ):
        return None
    if [tensor.shape for tensor in parameters + buffers] != _expected_shapes(policy, layers):
        return None
    if sum(parameter.numel() for parameter in parameters) > _MAX_COMPILED_WEIGHTS:
        return None
    return Network(parameters, Scales(*(buffer.numpy() for buffer in buffers)))


def _expected_shapes(policy: TargetPolicy, layers: list[nn.Linear]) -> list[Any]:
    """Those of each layer's weight and bias, and then of the `Scales`. The kernels check no bounds."""
    n, inputs = len(policy.step), len(policy.mean)
    widths = [inputs + policy.clock.shape[1], *(len(layer.weight) for layer in layers[:-1])]
    matrices = [(after, before) for before, after in itertools.pairwise(widths)]
    matrices.append((n, widths[0] + widths[-1] if len(widths) > 1 else widths[0]))  # The head sees the features too.
    by_stage = policy.horizon, n
    scales = [(inputs,), (inputs,), policy.clock.shape, by_stage, (n,), by_stage, by_stage, (policy.horizon + 1,)]
    return [shape for matrix in matrices for shape in (matrix, matrix[:1])] + scales


def _hooks(policy: nn.Module) -> list[Any]:
    """The tables of all hooks that a call of `policy` would run. One that torch does not have counts as full."""
    tables = [getattr(module, name, True) for module in policy.modules() for name in _HOOKS]
    return tables + [getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS]


class Watch:
    """Tells, in a microsecond or two, whether a `Network` still stands for the policy that it was made from."""

    def __init__(self, policy: Any) -> None:
        self._tables = [
            vars(module)[name] for module in policy.modules() for name in ("_parameters", "_buffers", "_modules")
        ]
        self._tables = [table for table in self._tables if table]
        self._members = [member for table in self._tables for member in table.values()]
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._hooks, self._risk_averse = _hooks(policy), policy.risk_averse.numpy()
        self._seen = self._look()

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> tuple[Any, ...]:
        members = itertools.chain.from_iterable(map(dict.values, self._tables))
        return (*map(id, members), *map(Tensor.data_ptr, self._tensors), any(self._hooks), self._risk_averse.item())
