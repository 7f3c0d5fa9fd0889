"""The script that the engine's interpreter runs: `launch.py MODULE ARGUMENT...`."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _load_package() -> None:
    """Loads it by its location. Adding its parent to sys.path would expose libraries that clash with vLLM's."""
    spec = importlib.util.spec_from_file_location("vllm_worker", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["vllm_worker"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vllm_worker"])


def _run(name: str, *arguments: str) -> None:
    try:
        module = importlib.import_module(f"vllm_worker.inside.{name}")
    except Exception as error:
        if name == "core":  # the worker would otherwise learn only an exit code
            importlib.import_module("vllm_worker.inside.features").report_fatal(error)
        raise
    module.main(*arguments)


if __name__ == "__main__":
    _load_package()
    _run(*sys.argv[1:])
elif __name__ == "__mp_main__":  # a process that vLLM spawned, where a forked one would have inherited all this
    _load_package()
    importlib.import_module("vllm_worker.lifetime").die_with_parent()
    importlib.import_module("vllm_worker.inside.features").install_in_spawned_process()
