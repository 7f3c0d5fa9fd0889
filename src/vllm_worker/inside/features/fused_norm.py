"""The feature `fused_norm`: the norm of Gemma 3 and Qwen3.5 takes one kernel in a start that does not compile.

Its weight is float32, which vLLM's own fused kernel refuses. So only the compiler would join its 13 operations.
"""

import contextlib
import functools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from vllm_worker.inside.features import Feature, Hook, is_cuda_build

_NORM = Hook("vllm.model_executor.layers.layernorm", "GemmaRMSNorm")
_VLLMS_VERSION = Hook("vllm.model_executor.layers.layernorm:GemmaRMSNorm", "forward_native", ("x", "residual"))
_REGISTER = Hook("vllm.model_executor.custom_op:CustomOp", "register_oot")


class WrongNumbersError(Exception):
    """It ends the start. The worker then starts without this feature, and compiles."""


class FusedNorm(Feature):
    hooks = (_NORM, _VLLMS_VERSION, _REGISTER)

    def applies(self, wanted: Collection[str]) -> bool:
        return is_cuda_build()

    def install(self) -> None:
        vllms_norm = _NORM.get()
        fused = type(vllms_norm.__name__, (vllms_norm,), {"forward_cuda": _forward})
        with contextlib.suppress(AssertionError):  # a plugin has registered its own
            _REGISTER.get()(fused, name=vllms_norm.__name__)
        fused.name = vllms_norm.name  # type: ignore[attr-defined]  # by which `custom_ops` switches it


def _forward(layer: Any, x: Any, residual: Any = None) -> Any:
    import torch

    from vllm_worker.inside.features import norm_kernel  # the CPU build has no Triton

    if torch.compiler.is_compiling() or not norm_kernel.takes(x, residual):
        return layer.forward_native(x, residual)
    _compare_with_vllm(x.shape[-1], x.dtype, x.device, layer.variance_epsilon)
    return norm_kernel.gemma_norm(x, residual, layer.weight, layer.variance_epsilon)


@functools.cache
def _compare_with_vllm(width: int, dtype: Any, device: Any, epsilon: float) -> None:
    """Runs on the card, once for each kind of norm. That is in vLLM's first pass, before any graph is captured."""
    import torch

    from vllm_worker.inside.features import norm_kernel

    weight = torch.linspace(-2, 2, width, dtype=torch.float32, device=device).to(dtype)
    vllms = functools.partial(_VLLMS_VERSION.get(), SimpleNamespace(weight=weight, variance_epsilon=epsilon))
    ours = functools.partial(norm_kernel.gemma_norm, weight=weight, epsilon=epsilon)
    if not norm_kernel.agree(ours, vllms, width, dtype, device):
        raise WrongNumbersError(f"The fused norm differs from vLLM's on this card, for {width} values of {dtype}.")


FEATURE = FusedNorm()
