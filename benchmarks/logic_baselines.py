"""What the logic benchmarks compare with, and the training loop that they share."""

import ctypes
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from rulebound import logic

TRUTH_TABLES = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))
C_GATES = (
    *("0", "{a} & {b}", "{a} & ~{b}", "{a}", "~{a} & {b}", "{b}", "{a} ^ {b}", "{a} | {b}"),
    *("~({a} | {b})", "~({a} ^ {b})", "~{b}", "{a} | ~{b}", "~{a}", "~{a} | {b}", "~({a} & {b})", "~0ULL"),
)


def omega(weight):
    if weight.shape[-1] == 4:
        return 0.5 + 0.5 * torch.sin(weight)
    return weight.softmax(-1) @ TRUTH_TABLES.to(weight.device)


def plain_gate(w, p, q):
    return w[..., 0] * (1 - p) * (1 - q) + w[..., 1] * (1 - p) * q + w[..., 2] * p * (1 - q) + w[..., 3] * p * q


def plain_net(net, x):
    """A `LogicNet` as the methods' descriptions write it."""
    for layer in net.layers:
        x = plain_gate(omega(layer.weight), x[:, layer.wiring[:, 0]], x[:, layer.wiring[:, 1]])
    return net.head(x)


def plain_table_net(net, x):
    """A `LogicNet` of wider IWP gates: each input in turn halves the table, with the batch as the last axis."""
    x = x.T.contiguous()
    for layer in net.layers:
        values = (0.5 + 0.5 * torch.sin(layer.weight)).unsqueeze(-1)
        for wires in layer.wiring.T:
            low, high = values.chunk(2, 1)
            values = low + x.index_select(0, wires).unsqueeze(1) * (high - low)
        x = values.squeeze(1)
    return net.head(x.T)


def gate_major_net(net, x):
    """The fastest plain-torch form known: the batch is the last axis, and a gate is `c0 + c1 a + b (c2 + c3 a)`."""
    x = x.T.contiguous()
    for layer in net.layers:
        w00, w01, w10, w11 = omega(layer.weight).unsqueeze(-1).unbind(1)
        a, b = x.index_select(0, layer.wiring[:, 0]), x.index_select(0, layer.wiring[:, 1])
        x = w00 + (w10 - w00) * a + b * (w01 - w00 + (w11 - w10 - w01 + w00) * a)
    return net.head(x.T)


def plain_convolution(layer, x):
    """A `ConvGateLayer` by `unfold` and indexing."""
    window, w = layer.window, omega(layer.weight)
    values = functional.unfold(x, window.kernel, padding=window.padding, stride=window.stride)[:, layer.wiring]
    for level in w.split([2**power for power in reversed(range(window.depth))], 1):
        values = plain_gate(level.unsqueeze(-2), values[:, :, 0::2], values[:, :, 1::2])
    return functional.max_pool2d(values.view(len(x), -1, *window.positions(*x.shape[2:])), window.pool)


def training_pass(model, forward, x, loss) -> Callable[[], None]:
    """One forward and backward pass, from fresh gradients."""
    weights = list(model.parameters())

    def run():
        for weight in weights:
            weight.grad = None
        loss(forward(x)).backward()
        if x.is_cuda:
            torch.cuda.synchronize()

    return run


def batches(samples: int, size: int, steps: int) -> Iterator[torch.Tensor]:
    epochs = (torch.randperm(samples)[: samples // size * size].split(size) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(epochs), steps)


class StatementPerGate:
    """Our rewrite of difflogic's unrolled C: a statement for each gate on 64-bit words, built with `-O1`.

    As there, booleans are packed one at a time, and each output goes through a ripple-carry counter.
    """

    def __init__(self, net: logic.LogicNet):
        self.features, self.classes = net.in_features, net.head.num_classes
        names, statements = [f"in[{index}]" for index in range(self.features)], []
        for depth, layer in enumerate(net.layers):
            functions = (layer.truth_tables().long() @ torch.tensor([8, 4, 2, 1])).tolist()
            last = depth == len(net.layers) - 1
            targets = [f"out[{gate}]" if last else f"v{depth}_{gate}" for gate in range(layer.num_gates)]
            for target, function, (a, b) in zip(targets, functions, layer.wiring.tolist(), strict=True):
                expression = C_GATES[function].format(a=names[a], b=names[b])
                statements.append(f"{'' if last else 'const word '}{target} = {expression};")
            names = targets
        size = len(names) // self.classes
        body = "\n".join(statements)
        source = f"""
            #include <stddef.h>
            typedef unsigned long long word;
            enum {{ FEATURES = {self.features}, CLASSES = {self.classes} }};
            enum {{ SIZE = {size}, DIGITS = {size.bit_length()} }};
            void gates(const word *in, word *out) {{ {body} }}
            static void count(const word *in, int *counts) {{
                static word out[CLASSES * SIZE];
                gates(in, out);
                for (int c = 0; c < CLASSES; c++) {{
                    word digits[DIGITS] = {{0}};
                    for (int g = 0; g < SIZE; g++) {{
                        word carry = out[c * SIZE + g];
                        for (int d = 0; d < DIGITS; d++) {{ digits[d] ^= carry; carry &= ~digits[d]; }}
                    }}
                    for (int s = 0; s < 64; s++) {{
                        int total = 0;
                        for (int d = DIGITS - 1; d >= 0; d--) total = total << 1 | (digits[d] >> s & 1);
                        counts[s * CLASSES + c] = total;
                    }}
                }}
            }}
            void from_packed(const word *in, int *counts, size_t words) {{
                for (size_t w = 0; w < words; w++) count(in + w * FEATURES, counts + w * 64 * CLASSES);
            }}
            void from_booleans(const _Bool *x, int *counts, size_t words) {{
                for (size_t w = 0; w < words; w++) {{
                    word in[FEATURES];
                    for (int f = 0; f < FEATURES; f++) {{
                        word bits = 0;
                        for (int s = 63; s >= 0; s--) bits = bits << 1 | x[(w * 64 + s) * FEATURES + f];
                        in[f] = bits;
                    }}
                    count(in, counts + w * 64 * CLASSES);
                }}
            }}"""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.c").write_text(source)
            subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "net.c", "-o", "net.so"], cwd=folder, check=True)
            self.library = ctypes.CDLL(str(Path(folder, "net.so")))

    def _call(self, function, x, words):
        counts = np.empty((64 * words, self.classes), np.int32)
        function(x.ctypes, counts.ctypes, ctypes.c_size_t(words))
        return counts

    def from_booleans(self, x):
        """`x` is C-contiguous, with a multiple of 64 samples."""
        return self._call(self.library.from_booleans, x, len(x) // 64)

    def from_packed(self, words):
        """`words` is uint64 `[samples / 64, features]`."""
        return self._call(self.library.from_packed, words, len(words))
