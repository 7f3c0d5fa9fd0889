import contextlib

import pytest

from vllm_worker.engine.diagnosis.wording import quoting
from vllm_worker.failures import Cause, Failure
from vllm_worker.supervision.blame import (
    Death,
    RestartBudget,
    Whose,
    a_request_can_cause,
    may_run_again,
    of_a_failed_start,
)
from vllm_worker.supervision.culprits import Culprits
from vllm_worker.supervision.gate import Ticket
from vllm_worker.supervision.search import Search, culprit_among


def failure(code="engine_dead", **details):
    return Failure(code, "", "Retry. If it recurs, mend it.", remedy="Mend it.", cause=Cause(**details))


def raised(exception, text="It is wrong at 0x1f", **details):
    return quoting(failure(**details), exception, text)


@pytest.mark.parametrize(
    ("attempts", "whose", "code"),
    [
        ([failure("model_gated")], Whose.DEPLOYMENT, "model_gated"),
        ([failure("gpu_out_of_memory")] * 4, Whose.DEPLOYMENT, "gpu_out_of_memory"),
        ([raised("ValueError"), raised("ValueError", "It is wrong at 0x2e")], Whose.DEPLOYMENT, "invalid_config"),
        ([raised("AssertionError", is_about_the_model=True)] * 2, Whose.DEPLOYMENT, "unsupported_model"),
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
        (
            [raised("RuntimeError", "It does not support multicasting", phase="compile")] * 2,
            Whose.EITHER,
            "engine_dead",
        ),
        ([raised("ValueError", phase="weights", package="flashinfer")] * 2, Whose.EITHER, "engine_dead"),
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
    ("causes", "led_to_safer_plan", "is_accused", "may_go_on"),
    [
        ([raised("ValueError")], False, False, True),
        ([raised("ValueError")] * 2, False, True, True),
        ([raised("ValueError"), raised("KeyError")], False, False, True),
        ([failure(signal="SIGKILL")] * 3, False, False, False),
        ([failure("gpu_out_of_memory")] * 3, True, False, True),
    ],
)
def test_a_lone_job(causes, led_to_safer_plan, is_accused, may_go_on):
    ticket = Ticket(deaths=[Death(cause, 0, led_to_safer_plan=led_to_safer_plan) for cause in causes])
    assert (culprit_among([ticket]) is ticket, may_run_again(ticket.deaths, 2)) == (is_accused, may_go_on)


def test_half_of_the_suspects_get_a_head_start_from_the_second_death_on_and_no_newcomer():
    search, death = Search(), Death(raised("ValueError"), 0)
    *suspects, newcomer = [Ticket() for _ in range(7)]
    assert (search.note_death(suspects, death), search.head_start(suspects)) == (False, [])
    assert search.note_death([*suspects, newcomer], death)
    assert search.head_start([newcomer, *suspects]) == suspects[:3]
    search.clear(suspects[:3])
    assert search.note_death([*suspects, newcomer], death)
    assert search.head_start([newcomer, *suspects]) == suspects[3:4]


@pytest.mark.parametrize(
    ("first", "second", "host_is_sick"),
    [
        (raised("IndexError"), raised("ZeroDivisionError"), False),
        (raised("IndexError"), raised("IndexError"), False),
        (raised("RuntimeError", "The shapes differ"), raised("RuntimeError", "The shapes differ"), False),
        (failure("gpu_out_of_memory"), failure("gpu_out_of_memory"), False),
        (failure("gpu_fault"), failure("engine_hung"), False),
        (failure("gpu_fault"), failure("gpu_fault"), True),
        (failure(signal="SIGSEGV"), failure(signal="SIGSEGV"), True),
        (raised("OSError", "[Errno 5] Input/output error"), raised("OSError", "[Errno 5] Input/output error"), True),
    ],
)
async def test_a_second_culprit_points_to_the_host_only_for_a_fault_that_a_host_can_have(first, second, host_is_sick):
    culprits = Culprits()
    culprits.accuse(Ticket({"prompt": "one"}), first)
    culprits.note_served()
    with pytest.raises(Failure, match="second job") if host_is_sick else contextlib.nullcontext():
        culprits.accuse(Ticket({"prompt": "two"}), second)


def test_a_worker_that_serves_nothing_blames_only_three_jobs():
    culprits = Culprits()
    for number in range(3):
        culprits.accuse(Ticket({"prompt": number}), failure("gpu_out_of_memory"))
    with pytest.raises(Failure, match="One job after another"):
        culprits.accuse(Ticket({"prompt": 3}), failure("gpu_out_of_memory"))


@pytest.mark.parametrize("serves", [True, False])
def test_old_deaths_are_forgotten_only_by_a_worker_that_serves(serves):
    budget = RestartBudget(2)
    for life in range(3):
        if serves:
            budget.note_served(life * 1000 - 1)
        budget.note_death(Death(failure(), life * 1000))
    assert budget.is_spent != serves
