"""Run it in vLLM's interpreter to skip Triton's compiler. No kernel runs, and a launch costs the host the same."""

import sys

from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

make_real_ir = ASTSource.make_ir


def make_ir(source, *arguments):
    """torch.compile reads a kernel's real code, to learn what it writes to."""
    is_for_machine_code = sys._getframe(1).f_code.co_name == "compile"
    return source.name if is_for_machine_code else make_real_ir(source, *arguments)


def describe(name, metadata):
    metadata.update(name=name, shared=0, tmem_size=0, tensordesc_meta=[])
    metadata.update(global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1)
    return "nothing"


def add_stages(backend, stages, options, language):
    stages.update(ttir=describe, ttgir=lambda *_: "nothing", ptx=lambda *_: "nothing", cubin=lambda *_: b"nothing")


ASTSource.make_ir = make_ir
CUDABackend.add_stages = add_stages
