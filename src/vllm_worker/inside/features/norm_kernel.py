"""Gemma's norm as one Triton kernel. It needs only torch, so that a card with no vLLM can test it."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

Norm = Callable[[torch.Tensor, torch.Tensor | None], Any]

_MAX_WIDTH = 2**14  # a whole row is held in registers
_MAX_INNER_ROWS = 2**16 - 1  # the limit of a grid's second axis
_VALUES_PER_WARP = 512
_MAX_WARPS = 16


@triton.jit  # type: ignore[untyped-decorator]
def _norm_row(  # type: ignore[no-untyped-def]
    inputs, residuals, weights, outputs, sums, outer_stride, inner_stride, width, epsilon, BLOCK: tl.constexpr
):
    outer = tl.program_id(0).to(tl.int64)
    inner = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_inside = columns < width
    packed = (outer * tl.num_programs(1) + inner) * width + columns

    row = tl.load(inputs + outer * outer_stride + inner * inner_stride + columns, is_inside, 0.0).to(tl.float32)
    if residuals is not None:
        row += tl.load(residuals + packed, is_inside, 0.0).to(tl.float32)
        tl.store(sums + packed, row, is_inside)

    variance = tl.sum(row * row) / width
    weight = tl.load(weights + columns, is_inside).to(tl.float32) + 1.0
    tl.store(outputs + packed, row * tl.rsqrt(variance + epsilon) * weight, is_inside)


def takes(hidden: torch.Tensor, residual: torch.Tensor | None) -> bool:
    """It takes rows of tokens, or of tokens and heads, also as a slice of a wider tensor."""
    if hidden.dim() not in (2, 3) or hidden.stride(-1) != 1 or hidden.shape[-1] > _MAX_WIDTH:
        return False
    if hidden.dim() == 3 and hidden.shape[1] > _MAX_INNER_ROWS:
        return False
    return residual is None or (residual.shape == hidden.shape and residual.is_contiguous())


def gemma_norm(hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float) -> Any:
    """Returns the normed rows. With a residual, it norms their sum, and returns that too."""
    rows = hidden if hidden.dim() == 3 else hidden.unsqueeze(1)
    outer, inner, width = rows.shape
    output = hidden.new_empty(hidden.shape)
    summed = None if residual is None else torch.empty_like(output)

    block = triton.next_power_of_2(width)
    warps = min(max(1, block // _VALUES_PER_WARP), _MAX_WARPS)
    tensors = (rows, residual, weight, output, summed)
    _norm_row[outer, inner](*tensors, rows.stride(0), rows.stride(1), width, epsilon, BLOCK=block, num_warps=warps)
    return output if summed is None else (output, summed)


def agree(one: Norm, other: Norm, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Compares two norms on rows of several sizes, with a residual and as a slice of heads."""
    chance = torch.Generator(device).manual_seed(0)
    values = torch.randn(2, 6, 3 * width, generator=chance, dtype=torch.float32, device=device)
    values *= torch.logspace(-3, 2, 6, dtype=torch.float32, device=device).unsqueeze(1)
    wide, other_wide = values.to(dtype)
    hidden = wide[:, :width].contiguous()
    residual = other_wide[:, :width].contiguous()
    heads = wide[:, width:].unflatten(1, (2, width))

    pairs = [(one(hidden, None), other(hidden, None)), (one(heads, None), other(heads, None))]
    pairs += zip(one(hidden, residual), other(hidden, residual), strict=True)
    return all(_are_close(*pair) for pair in pairs)


def _are_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """The order of a sum may change the last digit, or a few of them in float32."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    limits = torch.finfo(one.dtype)
    is_close = torch.isclose(one.float(), other.float(), rtol=max(1.01 * limits.eps, 1e-5), atol=limits.tiny)
    # It starts as all false, since the null GPU runs no kernel and would leave garbage in it.
    differs = torch.zeros(one.shape, dtype=torch.bool, device="cpu").to(one.device)
    torch.logical_not(is_close, out=differs)
    return not differs.cpu().any()
