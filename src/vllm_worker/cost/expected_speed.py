"""`fit`'s estimate for one user of a running worker, from what that worker says of itself."""

import os
from collections.abc import Mapping

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.cost.speed import RANGE_FACTOR, Load, estimate_speed
from vllm_worker.failures import Failure
from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.verdict import make_plan
from vllm_worker.model.parts import find_parts


def expected_speed(reported: Mapping[str, str], load: Load) -> str:
    """Takes the labels of the metric vllm_worker_deployment_info. Returns the end of a sentence."""
    if not reported:
        return "fit has no estimate, as this worker does not say what it runs"
    variables = {name.upper(): text for name, text in reported.items() if name != "gpu"}
    variables["HF_TOKEN"] = os.environ.get("HF_TOKEN", "")
    schema = shipped_schema()
    try:
        deployment = read_deployment(variables, schema, baked=False)
        hardware = find_hardware(reported["gpu"], Parallel.of(deployment.options).gpus)
        case = Case.of(deployment, find_parts(deployment, planning_only=True).metadata, hardware, schema)
    except Failure:
        return "fit has no estimate, as it cannot read that model from this machine"
    except ValueError:
        return f"fit has no estimate for the device {reported['gpu']}"

    speed = estimate_speed(case, make_plan(case), load)
    if speed is None:
        return "fit has no estimate for this model"
    tokens_per_s = speed.user_tokens_per_s
    spread = f"{tokens_per_s / RANGE_FACTOR:.0f} to {tokens_per_s * RANGE_FACTOR:.0f}"
    return f"fit estimates {tokens_per_s:.0f} ({spread}), without speculation"
