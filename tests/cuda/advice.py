"""Holds what `fit` recommends, and each way out that it offers, to vLLM's own set-up on each generation of card.

For any configs, such as a folder of downloaded ones: python -m tests.cuda.advice CONFIG.json...
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import rig
from tests.cuda import null_gpu
from tests.support import ROOT
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.flags import as_variables, to_arguments
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.fit.advice import plan_on_pool
from vllm_worker.fit.case import Case
from vllm_worker.fit.engine_checks import has_a_draft_head
from vllm_worker.fit.hardware import find_pool
from vllm_worker.fit.verdict import Plan, make_plan
from vllm_worker.model.parts import find_parts
from vllm_worker.units import MIB

GENERATIONS = ("A40", "L40S", "H100", "B200", "RTX PRO 6000")
DRAFT_HEAD = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


@dataclass
class Sample:
    name: str
    plan: Plan
    arguments: list

    @property
    def for_vllm(self):
        return {"arguments": self.arguments, "kv_bytes": int(self.plan.budget.kv_bytes)}


def setup_of(folder, hardware, schema):
    deployment = read_deployment({"MODEL_NAME": str(folder)}, schema)
    return Case.of(deployment, find_parts(deployment, planning_only=True).metadata, hardware, schema)


def arguments_of(plan, folder, schema):
    options = plan.options | {"model": str(folder), "tokenizer": str(rig.model_folder(rig.SMOLLM2))}
    return to_arguments(options, schema)


def cases_of(folder, card, schema):
    """Yields the recommendation, the widest split, and each change that `fit` may advise, where it says `fits`."""
    pool = find_pool(card)
    case = setup_of(folder, pool.hardware(), schema)
    fewest = case.on(pool.hardware(plan_on_pool(case, pool).count))
    changes = [{}, {"kv_cache_dtype": "fp8"}]
    changes += [] if case.metadata.checkpoint.quantization else [{"quantization": "fp8"}]
    changes += [DRAFT_HEAD] if has_a_draft_head(case) else []
    setups = [fewest.with_options(change) for change in changes]
    setups += [case.on(pool.hardware(8))] if fewest.hardware.count < 8 else []
    for each in setups:
        plan = make_plan(each)
        if plan.verdict == "fits":
            name = f"{folder.name} on {each.hardware.count} x {card} {as_variables(each.options)}"
            yield Sample(name.strip(), plan, arguments_of(plan, folder, schema))


def set_up(cases, card, on_gpu):
    """Returns vLLM's result for each case."""
    (described,) = find_pool(card).cards
    major, minor = str(described.capability).split(".")
    cards = f"8;{described.runpod_id};{int(described.usable_gib * 1024)};{major};{minor}"
    installation = Installation.find(on_gpu)
    env = engine_environment(os.environ | on_gpu, installation.stored_schema())
    env |= {"NULL_GPU": cards, "VLLM_CACHE_ROOT": str(installation.home), "VLLM_LOGGING_LEVEL": "CRITICAL"}
    env["TRANSFORMERS_VERBOSITY"] = "error"
    lines = [case.for_vllm for case in cases]
    with tempfile.NamedTemporaryFile("r") as results:
        command = [installation.python, ROOT / "tests/support/in_engine/set_up_models.py", results.name]
        exit_code = subprocess.run(command, input=json.dumps(lines), text=True, env=env).returncode
        found = [json.loads(line) for line in results]
    if len(found) == len(cases):
        return found
    rest = cases[len(found) + 1 :]
    return [*found, {"error": f"The process ended with {exit_code}."}, *(set_up(rest, card, on_gpu) if rest else ())]


def complaint(case, result):
    if "error" in result:
        return f"{case.name}: {result['error']}"
    blocks = result["state_blocks"]
    if blocks is not None and blocks < result["sequences"]:
        block_mib = case.plan.budget.kv_bytes / blocks / MIB
        return f"{case.name}: {result['sequences']} sequences, but {blocks} blocks of {block_mib:.1f} MiB"
    return None


def folder_for(config, name, root):
    (root / name).mkdir()
    (root / name / "config.json").write_text(json.dumps(config))
    return root / name


@contextlib.contextmanager
def rigged(paths):
    """Yields a null GPU's environment, the CUDA build's schema, and a model's folder for each config."""
    engine = ROOT / ".venv-cuda/engine/bin/python"
    with tempfile.TemporaryDirectory() as root:
        env = null_gpu.build(engine, Path(root)) | {"ENGINE_PYTHON": str(engine)}
        schema = Installation.find(env).stored_schema().as_in_image()
        names = [path.parent.name if path.stem == "config" else path.stem for path in paths]
        configs = {name: json.loads(path.read_text()) for name, path in zip(names, paths, strict=True)}
        yield env, schema, [folder_for(config, name, Path(root)) for name, config in configs.items()]


def chosen_cards():
    return os.environ.get("CARDS", ",".join(GENERATIONS)).split(",")


def main(paths):
    with rigged(paths) as (env, schema, folders):
        for card in chosen_cards():
            cases = [case for folder in folders for case in cases_of(folder, card, schema)]
            complaints = list(filter(None, map(complaint, cases, set_up(cases, card, env))))
            total = f"{card}: {len(cases) - len(complaints)} of {len(cases)} get through."
            print(*complaints, total, sep="\n", flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
