"""Quantized layers: their outputs, their gradients, and the steps of NVFP4 pretraining."""

from fpsim.harness.ops.check import Operation, examination
from fpsim.harness.ops.training import blockwise, hadamard, steps, stochastic
from fpsim.records.operands import FP8_OUTPUTS

OPERATIONS = [
    Operation(
        "linear_step", steps.subjects, examination(steps.cases, steps.Layer, steps.StepJudge), ("TRAINING_RECIPES",)
    ),
    Operation(
        "blockwise_linear",
        lambda declared: [fmt.name for fmt in FP8_OUTPUTS.values()],
        examination(blockwise.cases, blockwise.BlockwiseLayer, blockwise.BlockwiseJudge),
    ),
    Operation(
        "quantize_stochastic",
        lambda declared: ["nvfp4"],
        examination(stochastic.cases, stochastic.StochasticQuantizer, stochastic.StochasticJudge),
    ),
    Operation(
        "hadamard", lambda declared: ["16"], examination(hadamard.cases, hadamard.Transform, hadamard.HadamardJudge)
    ),
]
