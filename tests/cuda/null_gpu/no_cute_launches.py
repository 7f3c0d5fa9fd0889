"""Run it in vLLM's interpreter to count CuTe's kernels. They launch through a private table of the real driver.

The import initialises CUDA, so the feature `fork` steps aside after it.
"""

import ctypes

from cutlass.cutlass_dsl import tvm_ffi_provider


def count_a_launch(*arguments, **keywords):
    ctypes.CDLL("libcuda.so.1").count_kernel()


tvm_ffi_provider.TVMFFIJitCompiledFunction.__call__ = count_a_launch
tvm_ffi_provider.TVMFFIJitCompiledFunctionWithKwargs.__call__ = count_a_launch
