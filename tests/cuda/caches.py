"""Holds the planner's count of a cache's tokens to that of vLLM's CUDA build, which lays it out on a null GPU.

For any configs, such as a folder of downloaded ones: python -m tests.cuda.caches CONFIG.json...
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from tests.cuda import advice
from vllm_worker.fit.advice import plan_on_pool
from vllm_worker.fit.hardware import find_pool
from vllm_worker.fit.verdict import make_plan
from vllm_worker.units import GIB

CACHE_BYTES = 60 * GIB
CONTEXTS = (640, 8192, 32768, 131072)
DTYPES = ("auto", "fp8")
TOLERANCE = 0.05


@dataclass
class Sample(advice.Sample):
    contexts: list

    @property
    def for_vllm(self):
        return {"arguments": self.arguments, "kv_bytes": CACHE_BYTES, "contexts": self.contexts}


def cases_of(folder, card, schema, dtypes=DTYPES):
    """Yields the model on the fewest GPUs that hold it, with its own cache and with an FP8 one."""
    pool = find_pool(card)
    case = advice.setup_of(folder, pool.hardware(), schema)
    fewest = case.on(pool.hardware(plan_on_pool(case, pool).count))
    limit = case.metadata.checkpoint.context_limit or CONTEXTS[0]
    contexts = sorted({min(context, limit) for context in CONTEXTS})
    for dtype in dtypes:
        plan = make_plan(fewest.with_options({"kv_cache_dtype": dtype, "max_model_len": contexts[-1]}))
        if plan.knows_cache and plan.budget.kv_layout.caches:
            name = f"{folder.name} on {fewest.hardware.count} x {card}, KV_CACHE_DTYPE={dtype}"
            yield Sample(name, plan, advice.arguments_of(plan, folder, schema), contexts)


def misses(case, result):
    """Yields a line for each context at which the two counts are too far apart."""
    for context, vllms in zip(case.contexts, result["tokens"], strict=True):
        ours = case.plan.budget.kv_layout.capacity_tokens(CACHE_BYTES, context)
        if abs(ours - vllms) > TOLERANCE * vllms:
            yield f"{case.name}, at {context}: {ours:,} tokens, but vLLM has {vllms:,}"


def main(paths):
    with advice.rigged(paths) as (env, schema, folders):
        for card in advice.chosen_cards():
            cases = [case for folder in folders for case in cases_of(folder, card, schema)]
            results = zip(cases, advice.set_up(cases, card, env), strict=True)
            missed = [list(misses(case, result)) for case, result in results if "error" not in result]
            print(*(line for lines in missed for line in lines), sep="\n")
            print(f"{card}: vLLM sets up {len(missed)} of {len(cases)}, and {missed.count([])} of those agree.")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
