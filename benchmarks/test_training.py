"""A QAT step beside nn.Linear's and beside one built on torchao's eager quantizer; and the FP8 codec."""

import pytest

import fastpath
from benchmarks.cases import torchao_peers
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


def time_steps(measure, device, layers, **row):
    x, dy = torch.randn(M, K, device=device, requires_grad=True), torch.randn(M, N, device=device)

    def step_of(layer):
        wanted = [x, *layer.to(device).parameters()]
        return lambda: finished(torch.autograd.grad(layer(x), wanted, dy))

    runs = {who: step_of(layer) for who, layer in layers.items()}
    where = "cpu" if device == "cpu" else "gpu"
    measure(runs, case=f"{M}x{K}x{N} float32", work=6 * M * K * N, unit="FLOP", device=where, **row)
    return x


def saved_bytes(layer, x):
    """What the backward pass keeps of the input."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda saved: saved):
        layer(x.detach())
    return sum(sizes)


def torchao_layer(torchao):
    quantize, dequantize = torchao.quantizer("nvfp4"), torchao.dequantizer("nvfp4", torch.float32)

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

    return Layer(K, N)


def test_step(measure, device):
    layers = {OURS: fastpath.nn.QuantizedLinear(K, N), "nn.Linear": torch.nn.Linear(K, N)}
    if torchao := torchao_peers():
        layers["torchao eager"] = torchao_layer(torchao)
    x = time_steps(measure, device, layers, operation="QAT step nvfp4", target=Target(peer=2, against="torchao eager"))
    assert saved_bytes(layers[OURS], x) < saved_bytes(layers["nn.Linear"], x) / 5


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("pretraining step nvfp4", {"pretraining": True}),
        ("MXFP8 step, backward too", {"recipe": "mxfp8-e4m3", "grad_recipe": "mxfp8-e4m3"}),
    ],
    ids=["pretraining", "mxfp8"],
)
def test_fully_quantized_step(measure, device, operation, options):
    layers = {OURS: fastpath.nn.QuantizedLinear(K, N, **options), "nn.Linear": torch.nn.Linear(K, N)}
    time_steps(measure, device, layers, operation=operation)


def test_codec(measure, device):
    x, codec = torch.randn(1 << 14, 256, device=device), fastpath.comm.Fp8Codec()

    def in_torch():
        multiplier = 240 / x.abs().amax(1, keepdim=True)
        return finished((x * multiplier).to(torch.float8_e4m3fn).float() / multiplier)

    runs = {OURS: lambda: finished(codec.decode(codec.encode(x), length=x.numel())), "torch eager": in_torch}
    row = {"operation": "rowwise FP8 encode and decode", "case": "16384x256 float32", "work": x.numel()}
    measure(runs, device="cpu" if device == "cpu" else "gpu", **row)
