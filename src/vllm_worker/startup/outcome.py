"""What an attempt has come to: whether its engine will do, and what the operator is told of it."""

from dataclasses import asdict
from pathlib import Path

from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables
from vllm_worker.engine.diagnosis.remedies import FP8_CACHE, LARGER_GPU, Remedy, advice
from vllm_worker.engine.engine import Engine, StartReport
from vllm_worker.engine.engine_process import EngineProcess
from vllm_worker.engine.protocol import Facts
from vllm_worker.failures import Code, Failure
from vllm_worker.fit import report
from vllm_worker.fit.advice import advise_after_start
from vllm_worker.fit.case import Parallel
from vllm_worker.fit.parser_choice import tools_refusal
from vllm_worker.fit.verdict import context_floor
from vllm_worker.logs import log
from vllm_worker.model.source import withheld
from vllm_worker.startup.attempt import Attempt
from vllm_worker.startup.prepared import Prepared
from vllm_worker.units import gib

# The variables with which a user gets what the worker has come to by taking a choice back.
_INSTEAD_OF_A_CHOICE: dict[str, Options] = {
    "compilation_config": {"compilation_config": {}},
    "tensor_parallel_size": {"use_all_gpus": False},
}


def changes_of(prepared: Prepared, attempt: Attempt, first: Facts | None) -> Options:
    """Returns all that differs from the plan, by the names of the variables."""
    changes: Options = {}
    for name, value in attempt.taken_back.items():
        if value is not None:
            changes[name] = value
        changes |= _INSTEAD_OF_A_CHOICE.get(name, {})
    changes |= attempt.safer
    if first and changes.get("kv_cache_memory_bytes") == first.kv_bytes:
        del changes["kv_cache_memory_bytes"]  # any restart is given the size that was measured
    changes |= attempt.cured_variables

    asked = prepared.deployment.settings.features
    if tuple(attempt.spec.features) != asked:
        changes["engine_features"] = ",".join(attempt.spec.features) or "none"
    return changes


def advised(prepared: Prepared, failure: Failure) -> Failure:
    """Completes the failure of an attempt with what the checks before it have seen."""
    needed = [name for name in prepared.withheld if Path(name).name in (failure.cause.exception_text or "")]
    if needed:
        return withheld(needed[0], prepared.deployment.model.name)
    return advise_after_start(prepared.case, failure, prepared.deployment.env.get("RUNPOD_GPU_SIZE", ""))


def check_context(prepared: Prepared, attempt: Attempt, facts: Facts, first: Facts | None) -> Failure | None:
    """vLLM's `auto` settles for any length, however short."""
    length = facts.max_model_len
    if first and length < first.max_model_len:  # streams under way count on it
        return Failure(Code.CONTEXT_DOES_NOT_FIT, f"The context has shrunk to {length} tokens.", "Retry.")

    is_chosen = prepared.options["max_model_len"] == AUTO_CONTEXT and facts.generates
    is_enforced = prepared.deployment.settings.fit_check == "enforce"
    if is_chosen and is_enforced and length < context_floor(prepared.case):
        remedies = (Remedy(f"set MAX_MODEL_LEN={length} to accept that"), FP8_CACHE, LARGER_GPU)
        message = f"Beside the weights, the KV cache holds a context of only {length} tokens."
        return Failure(Code.MODEL_DOES_NOT_FIT, message, advice(remedies, attempt.settings), {"longest": length})
    return None


def engine_of(
    prepared: Prepared, attempt: Attempt, process: EngineProcess, changes: Options, *, passed_trial: bool
) -> Engine:
    case = prepared.case
    budget = prepared.plan.budget
    options = dict(attempt.settings.options)

    lost_context_tokens = 0
    if changes:  # otherwise, a difference is only the error of the plan's estimate
        lost_context_tokens = max(0, prepared.plan.max_model_len - process.facts.max_model_len)
    start_report = StartReport(
        changes=changes,
        phase_s=prepared.phase_s | process.output.phase_s,
        planned_gib={"weights_gib": gib(budget.weight_bytes), "kv_gib": gib(budget.kv_bytes)},
        lost_context_tokens=lost_context_tokens,
        idle_gpus=max(0, case.hardware.count - Parallel.of(options).gpus),
    )
    return Engine(
        process=process,
        deployment=prepared.deployment,
        schema=case.schema,
        metadata=case.metadata,
        options=options,
        passed_trial=passed_trial,
        tools_refusal=tools_refusal(case) if prepared.deployment.settings.fit_check == "enforce" else None,
        gpu=case.hardware.name,
        report=start_report,
    )


def log_start(prepared: Prepared, engine: Engine, took_s: float) -> None:
    _log_memory_and_features(prepared, engine)
    for warning in _losses(prepared, engine):
        log.warning("%s", warning)
    log.info("Ready after %.1f s: %s, %s.", took_s, prepared.phases, _phases(engine))


def log_restart(prepared: Prepared, engine: Engine, took_s: float) -> None:
    _log_memory_and_features(prepared, engine)
    log.info("Ready again after %.1f s: %s.", took_s, _phases(engine))


def _losses(prepared: Prepared, engine: Engine) -> list[str]:
    """Other workers of the endpoint may have needed no changes, and callers can tell them apart by these."""
    start_report = engine.report
    because = f"after a failed start, with {as_variables(start_report.changes)}"
    losses = []
    if start_report.lost_context_tokens:
        losses.append(
            f"The context is {engine.facts.max_model_len:,} tokens and not the {prepared.plan.max_model_len:,} that "
            f"were planned, {because}. Set MAX_MODEL_LEN to give all workers the same."
        )
    if start_report.idle_gpus and "tensor_parallel_size" in start_report.changes:
        gpus = prepared.case.hardware.count
        losses.append(f"The worker leaves {start_report.idle_gpus} of its {gpus} GPUs idle {because}.")
    return losses


def _log_memory_and_features(prepared: Prepared, engine: Engine) -> None:
    measured = engine.process.output.measured | asdict(engine.facts)
    log.info("Memory, beside vLLM's own figures:\n  %s", "\n  ".join(report.table(prepared.plan, measured)))
    log.info("Features: %s.", ", ".join(engine.facts.features) or "none, so this is plain vLLM")


def _phases(engine: Engine) -> str:
    phase_s = engine.process.output.phase_s
    return ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phase_s.items())
