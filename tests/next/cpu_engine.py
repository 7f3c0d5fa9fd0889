"""Makes an engine in which the newest vLLM generates on this CPU: python -m tests.next.cpu_engine VERSION FOLDER

No CPU wheel of it is published. So its Python is laid over the installed engine's torch and compiled kernels, and it
uses its runner for CPUs without Triton, whose few operations are built here. Experts and FP8 do not run this way.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder.vllm_source import unpack_source
from tests.support.processes import run
from vllm_worker.engine.installation import Installation, default_venv

SOURCES = ("block_table.cpp", "input_batch.cpp", "sampling_kernels.cpp", "topk_topp_exact.cpp")
# Its runner is meant for other CPUs than x86, and takes no logits processor, through which tests inject faults.
EDITS = {
    "platforms/cpu.py": {
        "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:": "if False:",
        "return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86": "return True",
    },
    "config/vllm.py": {'unsupported.append("custom logits processors")': "pass"},
    "v1/worker/cpu/sampler.py": {
        "            bad_words_state,\n        ]": "            bad_words_state,\n"
        "            *(__import__('pkgutil').resolve_name(name)(vllm_config, lp_req_state)\n"
        "              for name in vllm_config.model_config.logits_processors or ()),\n        ]"
    },
}


def build_operations(source, torch, target):
    """Binds the functions of these files that the installed engine's kernels lack."""
    code = "".join(f'#include "{name}"\n' for name in SOURCES)
    text = "".join((source / "csrc/cpu" / name).read_text() for name in SOURCES)
    names = re.findall(r"^(?:void|torch::Tensor) (\w+_cpu|cpu_\w+_exact)\(", text, re.MULTILINE)
    code += "#include <torch/library.h>\nusing namespace cpu_utils;\nTORCH_LIBRARY_FRAGMENT(_C, ops) {\n"
    code += "".join(f'ops.def("{name}", &{name});\n' for name in names) + "}\n"
    flags = ["-std=c++20", "-O1", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-DVLLM_CPU_EXTENSION", "-shared", "-fPIC"]
    folders = [source / "csrc", source / "csrc/cpu", torch / "include", torch / "include/torch/csrc/api/include"]
    command = ["g++", "-w", *flags, *(f"-I{folder}" for folder in folders), "-xc++", "-", "-o", target]
    command += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, input=code, text=True, check=True)


def lacking(source, installed):
    """Gives the requirements of this release that the installed engine does not have at all."""
    present = {canonicalize_name(each.name) for each in importlib.metadata.distributions(path=[str(installed)])}
    lines = [line.partition("#")[0].strip() for line in (source / "requirements/common.txt").read_text().splitlines()]
    return [line for line in lines if line and canonicalize_name(Requirement(line).name) not in present]


def main(version, folder):
    folder = Path(folder).absolute()
    if (folder / version).exists():
        return
    (installed,) = default_venv().glob("lib/*/site-packages")
    python = folder / "bin/python"
    run("uv", "venv", "--clear", "--python", default_venv() / "bin/python", folder)
    run("uv", "pip", "install", "--python", python, "--no-deps", "--compile-bytecode", f"vllm=={version}")
    packages = folder / installed.relative_to(default_venv())
    (packages / "engine.pth").write_text(str(installed))
    vllm = packages / "vllm"
    for library in vllm.glob("*.so"):
        library.unlink()
    for library in (installed / "vllm").glob("*.so"):
        shutil.copy(library, vllm)
    (metadata,) = packages.glob("vllm-*.dist-info/METADATA")
    edit(metadata, {f"\nVersion: {version}\n": f"\nVersion: {version}+cpu\n"})  # by which vLLM chooses its platform
    for name, changes in EDITS.items():
        edit(vllm / name, changes)
    with tempfile.TemporaryDirectory() as scratch:
        source = unpack_source(version, Path(scratch))
        build_operations(source, installed / "torch", vllm / "standalone.so")
        run("uv", "pip", "install", "--python", python, "--no-deps", "orjson", *lacking(source, installed))
    loading = f"\nimport torch\n\ntorch.ops.load_library({str(vllm / 'standalone.so')!r})\n"
    edit(vllm / "_cpu_ops.py", {"\nimport torch\n": loading})
    print(*Installation(python).describe(fill_registry_cache=True).gaps, sep="\n")
    (folder / version).touch()


def edit(path, changes):
    text = path.read_text()
    for old, new in changes.items():
        assert old in text, f"{path.name} no longer has {old!r}"
        text = text.replace(old, new, 1)
    path.unlink()  # it is a hard link into uv's cache
    path.write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
