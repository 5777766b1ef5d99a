"""A Verilog test bench that checks an exported module against given results."""

import numpy as np

from rulebound.logic.export.module import VerilogModule


def testbench_source(module: VerilogModule, features: np.ndarray, counts: np.ndarray, classes: np.ndarray) -> str:
    """A sample goes in on every clock edge, and its results are compared `latency` edges later."""
    feature_bits, prediction_bits = module.offsets[-1], module.prediction_bits
    count_bits = counts.shape[1] * module.count_bits
    clock = ".clk(clk), " if module.latency else ""
    samples, last = [], len(features) - 1
    for index, (sample, own, prediction) in enumerate(zip(features, counts.tolist(), classes.tolist(), strict=True)):
        packed = sum(count << group * module.count_bits for group, count in enumerate(own))
        results = f"{{{count_bits}'h{packed:x}, {prediction_bits}'d{prediction}}}"
        samples.append(
            f"        samples[{index}] = {feature_bits}'h{module.pack(sample):x}; results[{index}] = {results};\n"
        )
    return f"""\
// A test bench for {module.name}, written by rulebound. It prints PASS, or each wrong result and FAIL.
module {module.name}_testbench;
    reg clk = 0;
    reg [{feature_bits - 1}:0] features, samples [0:{last}];
    reg [{count_bits + prediction_bits - 1}:0] results [0:{last}];
    wire [{count_bits - 1}:0] counts;
    wire [{prediction_bits - 1}:0] prediction;
    integer sample, errors = 0;

    {module.name} circuit({clock}.features(features), .counts(counts), .prediction(prediction));

    initial begin
{"".join(samples)}\
        for (sample = -{module.latency}; sample <= {last}; sample = sample + 1) begin
            if (sample + {module.latency} <= {last}) features = samples[sample + {module.latency}];
            #1 if (sample >= 0 && {{counts, prediction}} !== results[sample]) begin
                $display("Sample %0d gives %h, not %h.", sample, {{counts, prediction}}, results[sample]);
                errors = errors + 1;
            end
            clk = 1;
            #1 clk = 0;
        end
        if (errors) $fatal(1, "FAIL: %0d of {last + 1} samples", errors);
        else $display("PASS: {last + 1} samples");
    end
endmodule
"""
