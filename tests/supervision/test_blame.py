import pytest

from vllm_worker.failures import Failure
from vllm_worker.supervision.blame import (
    RestartBudget,
    Suspicion,
    Whose,
    a_request_can_cause,
    after_a_death,
    deaths_on_account,
    of_a_failed_start,
)


def failure(code="engine_dead", **details):
    return Failure(code, "", "Retry. If it recurs, mend it.", details, remedy="Mend it.")


def raised(exception, text="It is wrong at 0x1f", **details):
    return failure(exception=exception, exception_text=text, **details)


@pytest.mark.parametrize(
    ("attempts", "whose", "code"),
    [
        ([failure("model_gated")], Whose.DEPLOYMENT, "model_gated"),
        ([failure("gpu_out_of_memory")] * 4, Whose.DEPLOYMENT, "gpu_out_of_memory"),
        ([raised("ValueError"), raised("ValueError", "It is wrong at 0x2e")], Whose.DEPLOYMENT, "invalid_config"),
        ([raised("AssertionError", phase="weights")] * 2, Whose.DEPLOYMENT, "unsupported_model"),
        ([raised("ConnectionError")] * 2, Whose.HOST, "download_failed"),
        ([failure("gpu_unavailable")], Whose.HOST, "gpu_unavailable"),
        ([failure("gpu_fault", hardware=True)] * 2, Whose.HOST, "gpu_fault"),
        ([failure("startup_timeout", phase="download")], Whose.HOST, "startup_timeout"),
        ([failure("startup_timeout", phase="compile")] * 2, Whose.EITHER, "startup_timeout"),
        ([failure(signal="SIGBUS")] * 2, Whose.EITHER, "engine_dead"),
        ([raised("ValueError"), raised("OSError")], Whose.EITHER, "engine_dead"),
        ([raised("OSError", "[Errno 5] Input/output error", phase="weights")] * 2, Whose.EITHER, "engine_dead"),
        ([raised("OSError", "[Errno 98] Address already in use")] * 2, Whose.EITHER, "engine_dead"),
        ([raised("RuntimeError", "Cannot start: NCCL is confused")] * 2, Whose.EITHER, "engine_dead"),
        ([raised("EOFError", "Ran out of input")] * 2, Whose.EITHER, "engine_dead"),
        ([raised("ValueError", "This is only supported on CUDA")] * 2, Whose.DEPLOYMENT, "invalid_config"),
        ([failure("host_out_of_memory")] * 2, Whose.EITHER, "host_out_of_memory"),
        ([Failure("context_does_not_fit", "", "", may_pass_elsewhere=True)], Whose.EITHER, "context_does_not_fit"),
    ],
)
def test_whose_fault_a_failed_start_is(attempts, whose, code):
    found, told = of_a_failed_start(attempts)
    assert (found, told.code, told.retryable) == (whose, code, whose is not Whose.DEPLOYMENT)
    assert told.retryable or "Retry" not in told.fix


@pytest.mark.parametrize(
    ("cause", "can"),
    [
        (failure("gpu_out_of_memory"), True),
        (failure("gpu_fault"), True),
        (failure("engine_hung"), True),
        (raised("ValueError"), True),
        (failure(signal="SIGSEGV"), True),
        (failure(signal="SIGKILL"), False),
        (failure(signal="SIGBUS"), False),
        (failure("engine_hung", signal="SIGSTOP"), False),
        (failure("gpu_fault", hardware=True), False),
        (failure(), False),
    ],
)
def test_what_a_request_can_cause(cause, can):
    assert a_request_can_cause(cause) == can


@pytest.mark.parametrize(
    ("causes", "has_safer_plan", "accused", "replays"),
    [
        ([raised("ValueError")], False, False, 1),
        ([raised("ValueError")] * 2, False, True, 1),
        ([raised("ValueError"), raised("KeyError")], False, False, 2),
        ([failure(signal="SIGKILL")] * 3, False, False, 3),
        ([failure("gpu_out_of_memory")] * 3, True, False, 1),
    ],
)
def test_a_lone_job(causes, has_safer_plan, accused, replays):
    suspicion = Suspicion()
    for life, cause in enumerate(causes):
        (suspicion,) = after_a_death([suspicion], cause, life=life, has_safer_plan=has_safer_plan)
    assert (suspicion.accused, suspicion.replays) == (accused, replays)


def test_suspects_are_halved_and_newcomers_are_not():
    after = after_a_death([Suspicion(1)] * 5 + [Suspicion()], raised("ValueError"), life=7, has_safer_plan=False)
    assert [suspicion.group for suspicion in after] == [(7, 0)] * 3 + [(7, 3)] * 2 + [None]


@pytest.mark.parametrize("serves", [True, False])
def test_old_deaths_are_forgotten_only_by_a_worker_that_serves(serves):
    budget = RestartBudget(2)
    for life in range(3):
        if serves:
            budget.note_served(life * 1000 - 1)
        budget.note_death(life, life * 1000)
    assert budget.is_spent() != serves


@pytest.mark.parametrize(
    ("searches", "deaths"),
    [([], 0), ([[2, 3, 4], [2, 3]], 3), ([[2, 3, 4], [2, 5, 6]], 5), ([[n] for n in range(30)], 3)],
)
def test_a_few_searches_at_once_are_on_account(searches, deaths):
    assert deaths_on_account(searches) == deaths
