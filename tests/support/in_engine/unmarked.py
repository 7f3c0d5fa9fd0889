"""Prints the places at which an EngineCore's graphs would not break, for each of these architectures.

It goes as a start does: the fork server's imports, the model's in the engine process, vLLM's variable, EngineCore.
"""

import gc
import json
import os
import re
import runpy
import sys
from pathlib import Path
from types import FunctionType

MARKED_IN_SOURCE = re.compile(r"^(?:    )?@eager_break_during_capture.*\n(?: *@.*\n)* *def (\w+)", re.MULTILINE)


def load(architecture):
    from vllm.model_executor.models.registry import ModelRegistry

    ModelRegistry.models[architecture].load_model_cls()


def engine_core(architecture):
    load(architecture)
    gc.unfreeze()  # or it would not list what the fork server has imported
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    marks = [each for each in functions if each.__code__.co_filename.endswith("breakable_cudagraph.py")]
    marked = {(each.__module__, each.__name__) for each in marks}

    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if name.startswith("vllm.")
    }
    sources = {name: Path(file).read_text() for name, file in files.items() if str(file).endswith(".py")}
    wanted = {(name, function) for name, source in sources.items() for function in MARKED_IN_SOURCE.findall(source)}
    print("RESULT", json.dumps([architecture, len(wanted), sorted(wanted - marked)]), flush=True)


def main(launcher, *architectures):
    runpy.run_path(launcher)["_load_package"]()
    from vllm_worker.config.features import FEATURES
    from vllm_worker.engine import protocol
    from vllm_worker.inside.features import fork

    assert fork.import_vllm(FEATURES)
    from vllm.utils.system_utils import get_mp_context

    for architecture in architectures:
        if os.fork() == 0:
            with fork.FEATURE.while_starting():
                load(architecture)
                os.environ[protocol.BREAKABLE_GRAPHS_VARIABLE] = "1"
                process = get_mp_context().Process(target=engine_core, args=[architecture])
                process.start()
                process.join()
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
