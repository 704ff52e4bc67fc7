"""The exporters' checkpoints audit clean, and the fault of each public report is named once it is planted in them."""

import pytest

from tests.checkpoints.planting import FAULTS, Copy
from tests.checkpoints.support import MANIFEST, audited, copy_of, exported, original_of

# One of each layout. `-m slow` takes all, and also plants each fault in every layer.
LAYOUTS = (
    *("ct-nvfp4", "ct-fp8-tensor-kv", "modelopt-nvfp4-moe", "quark-mxfp4", "torchao-nvfp4", "mlx-nvfp4-moe"),
    *("gguf-nvfp4", "gptoss-mxfp4", "hf-fp8-block-ue8m0-moe"),
)


@pytest.mark.parametrize("name", MANIFEST)
def test_a_healthy_checkpoint_has_no_finding(name):
    alone, beside = audited(exported(name)), audited(exported(name), original_of(name))
    assert alone.findings == beside.findings == []
    assert alone.checked >= MANIFEST[name]["quantized_layers"]
    figures = [layer["sqnr_db"] for layer in beside.observed["layers"]]
    assert [min(figures), max(figures)] == pytest.approx(MANIFEST[name]["sqnr_db"], abs=0.25)
    if MANIFEST[name]["dialect"]:
        assert beside.verdict == "exact"


def causes_found(name, fault, folder, in_all, with_reference):
    """None where the checkpoint cannot have the fault."""
    copy = Copy(copy_of(name, folder))
    layers = [layer for layer in copy.read.layers.values() if fault.suits(copy, layer)]
    if not layers or (in_all and not fault.in_all(copy)):
        return None
    for layer in layers if in_all else [layers[len(layers) // 2]]:
        fault.plant(copy, layer)
    copy.save()
    result = audited(copy.folder, original_of(name) if with_reference else None)
    if fault.needs_reference and not result.findings and any("rotated" in reason for reason in result.unchecked):
        return None  # and the audit says that it cannot tell
    return [finding.topic for finding in result.findings if not with_reference or finding.topic != fault.with_reference]


def assert_named(fault, names, folder, in_all, with_reference):
    found = {name: causes_found(name, fault, folder, in_all, with_reference) for name in names}
    found = {name: causes for name, causes in found.items() if causes is not None}
    assert found or (in_all and fault.needs_reference)
    assert {name: causes for name, causes in found.items() if causes not in [[c] for c in fault.causes.split()]} == {}


@pytest.mark.parametrize("report", FAULTS)
def test_a_reported_fault_is_the_one_finding(report, tmp_path):
    assert_named(FAULTS[report], LAYOUTS, tmp_path, False, FAULTS[report].needs_reference)


@pytest.mark.slow
@pytest.mark.parametrize("report", FAULTS)
@pytest.mark.parametrize(("in_all", "adds_reference"), [(False, False), (False, True), (True, False), (True, True)])
def test_in_every_checkpoint(report, in_all, adds_reference, tmp_path):
    assert_named(FAULTS[report], MANIFEST, tmp_path, in_all, adds_reference or FAULTS[report].needs_reference)
