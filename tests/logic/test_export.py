"""The C file compiled with gcc, and the Verilog simulated in Icarus, against the hardened network."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from rulebound import ModelError, logic
from tests.logic.helpers import hard_counts, on_and_beside, random_conv_net, random_net

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
THRESHOLDS = np.sort(np.random.default_rng(0).uniform(-140, 280, (11, 4)).round(1))
THRESHOLDS[:3] = [[-129, -128, -1, 0], [126, 127, 254, 255], [-1e30, 0.1, 0.1, 1e300]]


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0 and not result.stderr, result.stderr or result.stdout
    return result.stdout


def case(name, dtype="uint8"):
    """A model, and inputs for it."""
    bits = (torch.rand(300, 13).numpy() > 0.5).astype(dtype)
    if name == "thresholds":
        x = on_and_beside(THRESHOLDS.clip(-1e4, 1e4), 300, dtype)
        return random_net(11, [90, 70, 105], 5, encoder=logic.ThermometerEncoder(THRESHOLDS)), x
    if name == "conv":
        return random_conv_net(), on_and_beside(np.tile([40, 127.5, 200], (84, 1)), 300, dtype)
    if name == "constant":
        net = logic.LogicNet(13, [4], 2)
        net.layers[0].weight.data[:] = torch.tensor([-1, -1, 1, -1])[:, None]
        return net, bits
    if name == "tables":
        net = nn.Sequential(
            *(logic.InputWiseGateLayer(40, width, "gaussian", inputs=k) for width, k in [(13, 6), (40, 2), (40, 4)])
        )
        net[0].wiring[:20, 3:] = net[0].wiring[:20, 1:4].clone()
        return net.append(logic.GroupSum(2)), bits
    if name == "wires":
        return nn.Sequential(logic.InputWiseGateLayer(3, 13)), bits
    return random_net(classes=1 if name == "single" else 4, parametrization="op"), bits


def call_c(library, function, x, shape, dtype):
    out, workspace = np.empty(shape, dtype), np.full(library.model_workspace_bytes() // 8 + 1, -1)
    arguments = x.ctypes, ctypes.c_size_t(len(x)), out.ctypes, workspace.ctypes
    return None if getattr(library, f"model_{function}")(*arguments) else out


def build(circuit, folder, *flags, **options):
    assert circuit.to_c(folder / "model.c", **options) == "model"
    run("gcc", *STRICT, "-O1", *flags, folder / "model.c", "-o", folder / "model")
    return folder / "model"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "uint8") for name in ("bits", "single", "constant", "wires", "conv", "tables")]
    + [("thresholds", dtype) for dtype in ("float32", "float64", "uint8", "int8", "int64", "uint64")],
)
def test_c_equals_the_hardened_network(tmp_path, name, dtype):
    model, x = case(name, dtype)
    circuit, words = logic.to_circuit(model), f"-DMODEL_WORDS={1 + len(dtype) % 4}"
    library = ctypes.CDLL(
        build(circuit, tmp_path, "-shared", "-fPIC", "-DMODEL_MAIN", words, dtype=dtype, assume_format=True)
    )
    expected = hard_counts(model, x.astype(np.int64) if dtype == "uint64" else x)
    np.testing.assert_array_equal(call_c(library, "counts", x, expected.shape, np.int32), expected)
    np.testing.assert_array_equal(call_c(library, "predict", x, len(x), np.int32), circuit.predict(x))
    scores = call_c(library, "scores", x, expected.shape, np.float32)
    np.testing.assert_array_equal(scores, circuit.scores(x).astype(np.float32))


def test_c_program_reads_text_and_refuses_bad_input(tmp_path):
    net, x = random_net(encoder=logic.ThermometerEncoder(4)), torch.randint(6, (5, 13)) / 5
    program = build(logic.to_circuit(net), tmp_path, "-DMODEL_MAIN", "-fsanitize=undefined")
    text = "\r\n\r\n".join(separator.join(map(repr, row)) for row, separator in zip(x.tolist(), ",; \t,", strict=True))
    counts = hard_counts(net, x)
    found = np.loadtxt(run(program, input=text).splitlines(), int)
    np.testing.assert_array_equal(found, np.column_stack([counts.argmax(1), counts]))
    for text, message in [
        ("255 " * 13, "from -1 to 2"),
        ("nan " * 13, "not from"),
        ("0,1;" * 13, "26 numbers"),
        ("x", "float"),
    ]:
        result = subprocess.run(program, input=text, capture_output=True, text=True)
        assert result.returncode == 1 and message in result.stderr and not result.stdout


def test_c_refuses_non_binary_input_and_links_no_library(tmp_path):
    model, x = case("bits")
    library = ctypes.CDLL(build(logic.to_circuit(model), tmp_path, "-shared", "-fPIC", "-ffreestanding", "-nostdlib"))
    x[290, 12] = 2
    assert call_c(library, "predict", x, len(x), np.int32) is None


def simulate(path, module, x, classes):
    """Feed a sample on every clock edge. Return the counts and predictions, each read `latency` edges later."""
    width, words = module.offsets[-1], [module.pack(row) for row in x]
    steps = "".join(f"x = {width}'h{word:x}; tick;\n" for word in words + [0] * module.latency)
    clock = ".clk(clk), " if module.latency else ""
    (path.parent / "bench.v").write_text(f"""
        module bench;
          reg clk = 0; reg [{width - 1}:0] x;
          wire [{classes * module.count_bits - 1}:0] counts; wire [{module.prediction_bits - 1}:0] prediction;
          {module.name} dut({clock}.features(x), .counts(counts), .prediction(prediction));
          task tick; begin #1 $display("%h %h", counts, prediction); clk = 1; #1 clk = 0; end endtask
          initial begin {steps} end
        endmodule""")
    assert not run("iverilog", "-g2001", "-Wall", "-o", "bench", path, "bench.v", cwd=path.parent)
    lines = [line.split() for line in run("vvp", "bench", cwd=path.parent).splitlines()[module.latency :]]
    counts = [
        [int(word, 16) >> (module.count_bits * c) & (2**module.count_bits - 1) for c in range(classes)]
        for word, _ in lines
    ]
    return np.array(counts), np.array([int(word, 16) for _, word in lines])


@pytest.mark.parametrize("pipeline", [0, 1, 3])
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, "uint8", {}) for name in ("bits", "single", "constant", "wires", "conv", "tables")),
        ("thresholds", "uint8", {"feature_bits": 8}),
        ("thresholds", "int8", {"feature_bits": 8, "signed": True}),
        ("thresholds", "int16", {"feature_bits": 15, "signed": True}),
    ],
)
def test_verilog_equals_the_hardened_network(tmp_path, name, dtype, options, pipeline):
    model, x = case(name, dtype)
    circuit, x = logic.to_circuit(model), x[:60]
    module = circuit.to_verilog(tmp_path / "model.v", pipeline=pipeline, assume_format=True, **options)
    counts, predictions = simulate(tmp_path / "model.v", module, x, circuit.num_classes)
    np.testing.assert_array_equal(counts, hard_counts(model, x))
    np.testing.assert_array_equal(predictions, circuit.predict(x))
    assert bool(module.latency) == bool(pipeline)


def test_verilog_for_scaled_pixels(tmp_path):
    net = random_net(encoder=logic.ThermometerEncoder(14))  # Every threshold is a whole number of 255ths.
    circuit, x = logic.to_circuit(net), on_and_beside(np.tile(17.0 * np.arange(1, 15), (13, 1)), 60, "uint8")
    with pytest.raises(ModelError, match="merge"):
        circuit.to_verilog(tmp_path / "model.v", feature_bits=8)
    module = circuit.to_verilog(tmp_path / "model.v", divisor=255)
    np.testing.assert_array_equal(
        simulate(tmp_path / "model.v", module, x / 255, 3)[0], hard_counts(net, torch.tensor(x) / 255)
    )


def test_yosys_synthesizes_it_and_the_pipeline_cuts_the_adders_too(tmp_path):
    circuit, lengths = logic.to_circuit(random_net(6, [40, 64], 2, encoder=logic.ThermometerEncoder([3, 9]))), []
    for pipeline in (0, 1):
        circuit.to_verilog(tmp_path / "model.v", feature_bits=4, pipeline=pipeline)
        log = run("yosys", "-p", "read_verilog model.v; synth -top model; check -assert; ltp -noff", cwd=tmp_path)
        assert "Warning:" not in log.replace("ABC: Warning:", "") and ("DFF_P" in log) == bool(pipeline)
        lengths.append(int(log.split("(length=")[1].split(")")[0]))
    assert 2 * lengths[1] < lengths[0]


@pytest.mark.parametrize("stem", ["module", "3 d-net", "größe", "x*; `define", "int", "_", "n" * 200])
def test_any_file_name_gives_a_safe_name(tmp_path, stem):
    circuit = logic.to_circuit(random_net())
    name = circuit.to_c(tmp_path / f"{stem}.c")
    assert name.isidentifier() and circuit.to_verilog(tmp_path / f"{stem}.v").name == name
    run("gcc", *STRICT, "-fsyntax-only", (tmp_path / f"{stem}.c").rename(tmp_path / "model.c"))
    run("iverilog", "-g2012", "-t", "null", (tmp_path / f"{stem}.v").rename(tmp_path / "model.v"))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda circuit, path: circuit.to_c(path, name="a */ int b; /*"), "not safe"),
        (lambda circuit, path: circuit.to_c(path, name="a\n"), "not safe"),
        (lambda circuit, path: circuit.to_c(path, dtype="half; int x"), "dtype"),
        (lambda circuit, path: circuit.to_verilog(path, name="wire", feature_bits=9), "not safe"),
        (lambda circuit, path: circuit.to_verilog(path), "No integers of 64 bits"),
        (lambda circuit, path: circuit.to_verilog(path, feature_bits=0), "feature_bits"),
        (lambda circuit, path: circuit.to_verilog(path, assume_format=True, pipeline=-1), "pipeline"),
        (lambda circuit, path: circuit.to_verilog(path, feature_bits=9, divisor=0), "divisor"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, action, message):
    with pytest.raises(ModelError, match=message):
        action(logic.to_circuit(case("thresholds")[0]), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def real_valued():
    """A circuit on features of several scales, with its data."""
    x = torch.randn(300, 4, dtype=torch.float64) * torch.tensor([1, 1e-4, 1e6, 1]) + torch.tensor([0, 5, 0, 0])
    x[:, 3] = x[:, 3] > 0
    return logic.to_circuit(random_net(4, [200, 60], encoder=logic.ThermometerEncoder.fit(x, 15))), x


def test_without_a_format_each_feature_gets_a_faithful_one(tmp_path, real_valued):
    circuit, x = real_valued
    module = circuit.to_verilog(tmp_path / "model.v")
    assert module.feature_bits is None and module.formats[3] == logic.NumberFormat(1)
    assert [form.signed for form in module.formats] == [True, False, True, False]
    assert f"features[{module.offsets[2]} +: {module.formats[2].bits}]" in (tmp_path / "model.v").read_text()
    assert (simulate(tmp_path / "model.v", module, x, 3)[0] == circuit.counts(x).numpy()).all(1).mean() >= 0.99


@pytest.mark.parametrize(
    "options",
    [{"signed": True}, {"feature_bits": 16, "divisor": 256}, {"feature_bits": 8, "signed": True, "divisor": 256}],
)
def test_a_format_that_changes_the_model_is_refused_with_one_that_works(tmp_path, options):
    x = torch.randn(300, 2)
    circuit = logic.to_circuit(random_net(2, [200, 60], encoder=logic.ThermometerEncoder.fit(x, 15)))
    with pytest.raises(ModelError, match=r"merge|out of reach") as refusal:
        circuit.to_verilog(tmp_path / "model.v", **options)
    bits, divisor = re.search(r"feature_bits=(\d+), signed=True, divisor=(\d+)", str(refusal.value)).groups()
    module = circuit.to_verilog(tmp_path / "model.v", feature_bits=int(bits), signed=True, divisor=int(divisor))
    assert (simulate(tmp_path / "model.v", module, x, 3)[1] == circuit.predict(x).numpy()).mean() >= 0.99


def test_a_c_type_that_changes_the_model_is_refused(tmp_path, real_valued):
    for dtype in ("uint8", "int64"):
        with pytest.raises(ModelError, match='dtype="float64"'):  # Float32 is too coarse for 5 ± 1e-4.
            real_valued[0].to_c(tmp_path / "model.c", dtype=dtype)
    x = 1e9 + np.random.default_rng(0).normal(size=(99, 13))
    circuit = logic.to_circuit(random_net(encoder=logic.ThermometerEncoder.fit(x, 7)))
    with pytest.raises(ModelError, match=r'merge.*dtype="float64"'):
        circuit.to_c(tmp_path / "model.c", dtype="float32")
    library = ctypes.CDLL(build(circuit, tmp_path, "-shared", "-fPIC"))
    np.testing.assert_array_equal(call_c(library, "counts", x, (99, 3), np.int32), circuit.counts(x))


def test_features_known_to_be_bytes_need_no_reachable_thresholds(tmp_path):
    x = torch.randint(256, (50, 13))
    x[:, :6] = 255  # The threshold of a constant feature is its value, which no byte exceeds.
    fresh = random_net(encoder=logic.ThermometerEncoder(3))
    fresh.load_state_dict(random_net(encoder=logic.ThermometerEncoder.fit(x, 3)).state_dict())
    logic.to_circuit(fresh).save(tmp_path / "model.circuit")
    circuit = logic.Circuit.load(tmp_path / "model.circuit")
    assert circuit.to_c(tmp_path / "model.c", dtype="uint8") == "model"
    assert circuit.to_verilog(tmp_path / "model.v").feature_bits == 8
    with pytest.raises(ModelError, match="out of reach"):
        circuit.to_c(tmp_path / "model.c", dtype="int8")


def test_an_outlier_is_not_other_units(tmp_path):
    x = (0.9 * torch.rand(40, 13)).numpy()
    net = random_net(encoder=logic.ThermometerEncoder.fit(x, 3))
    circuit = logic.to_circuit(net)
    library = ctypes.CDLL(build(circuit, tmp_path, "-shared", "-fPIC"))
    x[:, 2], x[0, 5], x[7] = 40, -1e9, 1000
    for batch in (x, x[:1]):
        expected = hard_counts(net, batch)
        np.testing.assert_array_equal(circuit.counts(batch), expected)
        np.testing.assert_array_equal(call_c(library, "counts", batch, expected.shape, np.int32), expected)
        assert net(torch.tensor(batch)).isfinite().all()
    assert logic.ThermometerEncoder.fit(x[8:, :1], 3)(torch.tensor([[40.0]])).all()
    assert call_c(library, "predict", 255 * x, 40, np.int32) is None
    x[3, 3] = np.nan
    assert call_c(library, "predict", x, 40, np.int32) is None


@pytest.mark.parametrize("name", ["thresholds", "single", "constant", "tables"])
def test_blif_equals_the_hardened_network(tmp_path, name):
    model, x = case(name)
    circuit = logic.to_circuit(model)
    module = circuit.to_blif(tmp_path / "model.blif", assume_format=True)
    run("yosys-abc", "-c", "read_blif model.blif; strash", cwd=tmp_path)
    run("yosys", "-q", "-p", "read_blif -wideports model.blif; write_verilog model.v", cwd=tmp_path)
    counts, predictions = simulate(tmp_path / "model.v", module, x[:40], circuit.num_classes)
    np.testing.assert_array_equal(counts, hard_counts(model, x[:40]))
    np.testing.assert_array_equal(predictions, circuit.predict(x[:40]))


def test_a_test_bench_fails_on_another_circuit(tmp_path):
    (model, x), other = case("bits"), logic.to_circuit(case("bits")[0])
    logic.to_circuit(model).to_testbench(tmp_path / "bench.v", other.to_verilog(tmp_path / "model.v"), x[:9])
    run("iverilog", "-o", "bench", "model.v", "bench.v", cwd=tmp_path)
    result = subprocess.run(["vvp", "bench"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "FAIL" in result.stdout and "PASS" not in result.stdout


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 7, 11, 12, 17, 63, 64, 200, 700])
def test_the_compressor_tree_counts_any_number_of_votes(tmp_path, size):
    layer = logic.InputWiseGateLayer(2 * size, size)  # Wires, some of them inverted or several times in a class.
    layer.weight.data[::3] *= -1
    layer.wiring[size:, 0] = torch.randint(size, (size,))
    model = nn.Sequential(layer, logic.GroupSum(2))
    x = (torch.rand(30, size) < torch.linspace(0, 1, 30)[:, None]).numpy()
    x[:, layer.wiring[:size:3, 0]] ^= True  # So that the first count goes from none to all.
    module = logic.to_circuit(model).to_verilog(tmp_path / "model.v")
    counts, predictions = simulate(tmp_path / "model.v", module, x, 2)
    np.testing.assert_array_equal(counts, hard_counts(model, x))
    np.testing.assert_array_equal(predictions, counts.argmax(1))


def test_the_lut_estimate_is_within_a_tenth_of_yosys(tmp_path):
    encoder = logic.ThermometerEncoder([7, 63, 127, 200])
    circuit = logic.to_circuit(random_net(12, [70], 5, encoder=encoder, inputs=4))
    circuit.to_verilog(tmp_path / "model.v")
    log = run("yosys", "-p", "read_verilog model.v; synth_xilinx -flatten -noiopad -nowidelut", cwd=tmp_path)
    cells = re.findall(r"^ +(?:LUT\d +(\d+)|(\d+) +LUT\d)$", log.rpartition("Printing statistics")[2], re.MULTILINE)
    assert circuit.summary().luts == pytest.approx(sum(int("".join(cell)) for cell in cells), rel=0.1)


def test_a_comparator_reads_only_the_bits_it_needs():
    for threshold, luts in [(127, 0), (63, 1), (3, 1), (200, 2)]:
        model = logic.LogicNet(1, [1], 1, encoder=logic.ThermometerEncoder([threshold]))
        assert logic.to_circuit(model).summary().luts.comparators == luts
