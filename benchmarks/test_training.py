"""A QAT step beside nn.Linear's and beside one built on torchao's eager quantizer; and the FP8 codec."""

import pytest

import fastpath
from benchmarks.results import OURS, Target

torch = pytest.importorskip("torch", reason="pip install 'torch>=2.11'")

M, K, N = 512, 2048, 2048
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def equal_threads():
    torch.manual_seed(0)
    torch.set_num_threads(fastpath.cpu.get_num_threads())


def finished(result):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def time_step(measure, device, layer, **entry):
    x, dy = torch.randn(M, K, device=device, requires_grad=True), torch.randn(M, N, device=device)
    wanted = [x, *layer.to(device).parameters()]
    measure(
        lambda: finished(torch.autograd.grad(layer(x), wanted, dy)),
        case=f"{M}x{K}x{N} float32",
        work=6 * M * K * N,
        unit="FLOP",
        device="cpu" if device == "cpu" else "gpu",
        **{"operation": "QAT step nvfp4"} | entry,
    )
    return x


def saved_bytes(layer, x):
    """What the backward pass keeps of the input."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda saved: saved):
        layer(x.detach())
    return sum(sizes)


def test_step(measure, device, benchmark):
    layer = fastpath.nn.QuantizedLinear(K, N)
    x = time_step(measure, device, layer, who=OURS, target=Target(peer=2, against="torchao eager"))
    share = saved_bytes(layer, x) / saved_bytes(torch.nn.Linear(K, N, device=device), x)
    benchmark.extra_info["saved activations over float32's"] = share
    assert share < 1 / 5


@pytest.mark.parametrize("operation", ["QAT step nvfp4", "pretraining step nvfp4"])
def test_float_step(measure, device, operation):
    time_step(measure, device, torch.nn.Linear(K, N), who="nn.Linear", operation=operation)


def test_pretraining_step(measure, device):
    time_step(measure, device, fastpath.nn.QuantizedLinear(K, N, pretraining=True), operation="pretraining step nvfp4")


def test_torchao_step(measure, device):
    pytest.importorskip("torchao", reason="pip install torchao==0.18.0")
    from benchmarks.torchao_peers import dequantizer, quantizer

    quantize, dequantize = quantizer("nvfp4"), dequantizer("nvfp4", torch.float32)

    class Step(torch.autograd.Function):
        """Like ours and like torchao's own, which needs Blackwell, it saves the packed operands."""

        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.operands = quantize(x), quantize(weight)
            return torch.nn.functional.linear(*(dequantize(*q) for q in ctx.operands), bias)

        @staticmethod
        def backward(ctx, dy):
            x, weight = (dequantize(*q) for q in ctx.operands)
            return dy @ weight, dy.T @ x, dy.sum(0)

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Step.apply(x, self.weight, self.bias)

    time_step(measure, device, Layer(K, N), who="torchao eager")


def time_round_trip(measure, device, round_trip, who):
    x = torch.randn(1 << 14, 256, device=device)
    entry = {"operation": "rowwise FP8 encode and decode", "case": "16384x256 float32", "work": x.numel(), "who": who}
    measure(lambda: finished(round_trip(x)), device="cpu" if device == "cpu" else "gpu", **entry)


def test_codec(measure, device):
    codec = fastpath.comm.Fp8Codec()
    time_round_trip(measure, device, lambda x: codec.decode(codec.encode(x), length=x.numel()), OURS)


def test_torch_codec(measure, device):
    def round_trip(x):
        multiplier = 240 / x.abs().amax(1, keepdim=True)
        return (x * multiplier).to(torch.float8_e4m3fn).float() / multiplier

    time_round_trip(measure, device, round_trip, "torch eager")
