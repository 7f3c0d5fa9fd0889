"""RunPod's limit on a start, and what follows from it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from vllm_worker.config.access import is_serverless
from vllm_worker.config.deployment import Deployment
from vllm_worker.config.values import parse_float
from vllm_worker.failures import Cause, Code, Failure

VARIABLE = "RUNPOD_INIT_TIMEOUT"
DEFAULT_LIMIT_S = 420
_MARGIN_S = 30  # for the container's own start, and for telling a job
_MIN_SILENCE_S = 180  # torch.compile can trace a large model silently for a while


def start_limit_s(env: Mapping[str, str]) -> float:
    """Only a serverless worker has one."""
    if not is_serverless(env):
        return math.inf
    try:
        limit_s = parse_float(env.get(VARIABLE, ""))
    except ValueError:
        return DEFAULT_LIMIT_S
    return limit_s if limit_s > 0 else DEFAULT_LIMIT_S


def usable_s(limit_s: float) -> float:
    return limit_s - min(_MARGIN_S, limit_s / 4)


def silence_limit_s(deployment: Deployment) -> float:
    """Returns how long a start may show no progress. Unless the user says, it leaves time for a second attempt."""
    timeout_s = deployment.settings.vllm_startup_timeout
    if "VLLM_STARTUP_TIMEOUT" in deployment.env:
        return timeout_s
    half_s = start_limit_s(deployment.env) / 2 - _MARGIN_S
    return min(timeout_s, max(_MIN_SILENCE_S, half_s))


def late_start(limit_s: float, phase: str, last_failure: Failure | None) -> Failure:
    """Returns what a job is told when the time is nearly up, and the start still goes on."""
    near = f"RunPod's limit for a start, {limit_s:g} s, is near"
    if last_failure is None:
        message = f"The worker is still in the phase '{phase}' of its start, and {near}."
        fix = f"Retry. If it recurs, set {VARIABLE}={2 * limit_s:g} on the endpoint, or keep the model on a volume."
        return Failure(Code.STARTUP_TIMEOUT, message, fix, cause=Cause(phase=phase))

    message = f"{last_failure.message} The worker is trying again, but {near}."
    fix = f"{last_failure.fix} {VARIABLE}={2 * limit_s:g} would give the worker more time to mend it."
    return replace(last_failure, message=message, fix=fix, remedy=None, may_pass_elsewhere=True)
