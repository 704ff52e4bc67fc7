"""fake_quantize: a quantizer that returns its values. It faces the quantize cases, and gets the quantize classes."""

from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.ops.fake_quantize.judge import FakeJudge
from fpsim.harness.ops.fake_quantize.source import FakeQuantizer, summable_cases
from fpsim.harness.ops.quantize import examine
from fpsim.harness.ops.quantize.cases import training_recipes


def _examine(check: Check) -> None:
    examine(check, FakeQuantizer(check.backend, check.subject), FakeJudge, summable_cases)


OPERATIONS = [Operation("fake_quantize", training_recipes, _examine, ("TRAINING_RECIPES",))]
