"""Fused kernels as bare functions, in the signatures that libraries give them."""

import torch

FP8 = torch.float8_e4m3fn


def groups(y, size=128):
    blocks = y.float().unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).clamp(-448, 448).to(FP8).flatten(-2), scales.squeeze(-1)


def normed(h, weight, eps):
    return (h.float() * torch.rsqrt(h.float().square().mean(-1, keepdim=True) + eps)).to(weight.dtype) * weight


def silu(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def norm(x, weight, eps):
    return groups(normed(x, weight, eps))


def norm_unnamed(a, c, d):
    return norm(a, c, d)


def norm_ignoring_eps(x, weight, eps=1e-6):
    return norm(x, weight, 1e-6)


def norm_into_buffers(result, input, weight, scales, epsilon, group_size):
    result.view(FP8)[...], scales[...] = groups(normed(input, weight, epsilon), group_size)


def norm_static(out, input, weight, scale, epsilon):
    out.view(FP8)[...] = (normed(input, weight, epsilon).float() / scale).clamp(-448, 448).to(FP8)


def norm_static_inverted(x, weight, scale, eps):
    return (normed(x, weight, eps).float() * scale).clamp(-448, 448).to(FP8)


def add_norm_in_place(x, residual, weight, eps):
    residual += x
    return norm(residual, weight, eps)


def add_norm_returning_all(x, residual, weight, eps):
    y = normed(h := x + residual, weight, eps)
    return groups(y), y, h


def add_norm_returning_the_old(x, residual, weight, eps):
    return *norm(x + residual, weight, eps), residual


def silu_column_major(x):
    codes, scales = groups(silu(x))
    return codes, scales.mT.contiguous().mT


def silu_apart(gate, up):
    return groups(silu(torch.cat([gate, up], -1)))


def silu_swapped(x):
    return groups(silu(x.roll(x.shape[-1] // 2, -1)))


def swiglu(x, alpha=1.0, limit=None):
    gate, up = x[..., ::2].float().clamp(max=limit), x[..., 1::2].float().clamp(-limit, limit)
    return groups(gate * torch.sigmoid(alpha * gate) * (up + 1))


def layer_norm(x, gamma, beta, eps):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, eps)


def layer_norm_quantize(x, gamma, beta, eps):
    return groups(layer_norm(x.float(), gamma.float(), beta.float(), eps).to(x.dtype))


def layer_norm_without_bias(x, gamma, beta, eps):
    return layer_norm_quantize(x, gamma, 0 * beta, eps)


def geglu(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.gelu(gate) * up


def geglu_quantize(x):
    return groups(geglu(x.float()))
