"""Single scenarios, with what exactly is to come of each. Every one is also held to the four rules."""

import itertools
import random

import pytest

from tests.simulation import world as world_module
from tests.simulation.rules import breaches
from tests.simulation.scenario import POISONS, SOCKET_ENDS, Event, HostFaults, Request, Scenario
from tests.simulation.world import play
from vllm_worker.config.features import FEATURES
from vllm_worker.failures import Failure
from vllm_worker.serving.metrics import Metrics
from vllm_worker.startup.preparer import Preparer
from vllm_worker.supervision.culprits import REMEMBER_S
from vllm_worker.supervision.search import MAX_TURN_S

READY_S = 2
LONG = {"tokens": 40, "token_s": 5}


def jobs(count, at_s=READY_S, **fields):
    return [Event(at_s, "submit", Request(f"{at_s}-{number}-{fields}", **fields)) for number in range(count)]


def death(how, at_s):
    return [Event(at_s, "death", how)]


def played(events, *start_faults, socket_end="at once", hosts=None, **settings):
    hosts = hosts or (HostFaults(start_faults, socket_end),)
    world = play(Scenario(events, hosts, settings))
    assert breaches(world) == []
    world.host = world.hosts[0]
    return world


def outcomes(world):
    """True stands for an answer."""
    return [(job.failure["code"], job.failure["retryable"]) if job.failure else True for job in world.jobs]


def metrics_of(world):
    return Metrics(world.host.worker, lambda: 0).text().decode()


@pytest.mark.parametrize("socket_end", SOCKET_ENDS)
@pytest.mark.parametrize("how", ["killed", "bug", "oom", "stuck", "stopped"])
def test_one_death_costs_no_job_whatever_the_sockets_say(socket_end, how):
    slow = {"tokens": 6, "token_s": 1}
    world = played(jobs(2, stream=True, **slow) + jobs(2, **slow) + death(how, 5), socket_end=socket_end)
    assert (outcomes(world), len(world.host.engines)) == ([True] * 4, 2)
    noticed_within_s = 360 if how in ("stuck", "stopped") else 5
    assert max(job.deliveries[0].runs_s[1] for job in world.jobs) < 5 + noticed_within_s


def test_a_worker_with_no_file_descriptor_is_busy_and_keeps_its_engine():
    events = [*jobs(1, **LONG), Event(3, "no file descriptors", 2), *jobs(1, at_s=4), *jobs(1, at_s=6)]
    world = played(events)
    assert (outcomes(world), len(world.host.engines)) == ([True, ("worker_busy", True), True], 1)


def test_an_accused_job_is_not_blamed_when_no_trial_can_be_sent():
    events = [*jobs(1, **LONG), *death("bug", 3), *death("bug", 5), Event(5.5, "no file descriptors", 2)]
    assert outcomes(played(events)) == [("engine_dead", True)]


def test_an_error_in_the_clean_up_does_not_stop_the_restart():
    world = played(jobs(1, **LONG) + death("stuck", 5), hosts=(HostFaults(clean_up_raises=True),))
    assert (outcomes(world), len(world.hosts)) == ([True], 1)


@pytest.mark.parametrize("place", ["heartbeat", "dispatcher", "supervisor", "autopsy"])
def test_a_bug_ends_the_worker_and_its_jobs_fail_as_retryable(place):
    events = [*jobs(2, **LONG), Event(3, "worker bug", place), *jobs(1, at_s=4), *death("killed", 5)]
    world = played(events)
    assert (outcomes(world)[:2], world.host.exit_code) == ([("internal_error", True)] * 2, 1)


def test_when_the_budget_is_spent_held_jobs_fail_as_retryable_and_the_worker_ends():
    world = played(jobs(2, **LONG) + death("ecc", 3) + death("ecc", 6), max_engine_restarts=1)
    assert (outcomes(world), world.host.exit_code) == ([("gpu_fault", True)] * 2, 1)


@pytest.mark.parametrize("kind", POISONS)
@pytest.mark.parametrize("others", [0, 1, 31])
@pytest.mark.parametrize("seed", range(3))
def test_poison_jobs_fail_alone_in_few_restarts_and_long_jobs_outlive_them(kind, others, seed):
    first = jobs(others, tokens=100, token_s=5, stream=bool(seed)) + jobs(1, kind=kind, stream=seed == 1)
    random.Random(seed).shuffle(first)
    world = played(first, max_concurrency=32)
    assert [job.request.kind for job in world.jobs if job.failure] == [kind]
    assert not any(job.failure["retryable"] for job in world.jobs if job.failure)
    deaths_when_alone = 4 if kind == "oom" else 2
    deaths_in_the_search = 6 if others else 0  # five halvings of 32 jobs, and then one alone
    assert len(world.host.engines) - 1 <= deaths_when_alone + deaths_in_the_search
    assert "max-num-seqs" not in world.host.engines[-1].flags


def test_a_long_job_outlives_one_poison_job_after_another():
    events = jobs(3, tokens=100, token_s=5, stream=True)
    for number in range(6):
        events += jobs(1, at_s=10 + 40 * number, kind="bug") + jobs(1, at_s=40 + 40 * number)
    world = played(events)
    assert outcomes(world) == [True] * 3 + [("engine_dead", False), True] * 6


def test_no_job_waits_longer_than_a_turn_for_suspects_that_run_well():
    world = played(jobs(8, **LONG) + death("bug", 60) + death("bug", 120), max_concurrency=8)
    waits_s = [job.deliveries[0].runs_s[2] - world.host.engines[2].ready_s for job in world.jobs]
    assert [round(wait_s) for wait_s in waits_s] == [0] * 4 + [15] * 4
    assert (outcomes(world), MAX_TURN_S) == ([True] * 8, 15)


def test_a_proved_poison_is_refused_at_once_for_a_stated_time():
    poison = Request("again", kind="bug")
    world = played([Event(at_s, "submit", poison) for at_s in (2, 20, 20 + REMEMBER_S - 30, 20 + REMEMBER_S)])
    assert outcomes(world) == [("engine_dead", False)] * 4
    assert [len(job.deliveries[0].runs_s) for job in world.jobs] == [2, 0, 0, 2]


def test_copies_of_a_poison_that_are_in_flight_share_its_verdict():
    world = played([Event(READY_S, "submit", Request("copy", kind="bug"))] * 4)
    assert (outcomes(world), len(world.hosts)) == ([("engine_dead", False)] * 4, 1)


def test_jobs_that_only_a_smaller_batch_cures_are_cured():
    world = played(jobs(3, kind="large"), max_concurrency=1)
    assert (outcomes(world), len(world.host.engines)) == ([True] * 3, 3)


@pytest.mark.parametrize(("apart_s", "shrinks_the_batch"), [(100, True), (700, False)])
def test_a_safer_plan_ends_at_the_first_restart_after_ten_good_minutes(apart_s, shrinks_the_batch):
    world = played(death("oom", 5) + jobs(1, at_s=50) + death("oom", 5 + apart_s))
    assert ("max-num-seqs" in world.host.engines[-1].flags) == shrinks_the_batch


def test_a_host_that_fails_under_some_jobs_blames_one_and_leaves():
    poisons = jobs(1, kind="illegal access") + jobs(1, at_s=60, kind="illegal access")
    world = played(poisons + jobs(4, at_s=30))
    assert outcomes(world) == [("gpu_fault", False), *[True] * 4, ("gpu_fault", True)]
    assert world.host.exit_code == 1


@pytest.mark.parametrize("concurrency", [1, 3, 32])
def test_a_sick_host_soon_leaves_and_blames_no_job_while_others_die_too(concurrency):
    world = played([Event(0, "sick"), *jobs(40)], max_concurrency=concurrency)
    assert (world.host.exit_code, outcomes(world).count(("gpu_fault", False))) == (1, concurrency == 1)
    assert len(world.host.engines) < 15


def test_two_faults_of_which_one_is_the_hardwares_blame_no_job():
    world = played(jobs(1, **LONG) + death("ecc", 3) + death("illegal access", 6))
    assert outcomes(world) == [True]


def test_a_fault_of_the_hardware_does_not_set_the_search_back():
    events = jobs(3, **LONG) + jobs(1, kind="bug", tokens=2, token_s=1)
    for at_s in range(3, 12):
        world = played(events + death("ecc", at_s))
        assert outcomes(world) == [True] * 3 + [("engine_dead", False)]


def test_a_job_is_not_blamed_for_the_hang_of_one_that_was_cancelled_meanwhile():
    events = jobs(1, tokens=200, token_s=5)
    for number, at_s in enumerate((10, 400), 1):
        events += [*jobs(1, at_s=at_s, kind="hang"), Event(at_s + 20, "cancel", number)]
    world = played(events)
    assert (world.jobs[0].status, len(world.host.engines)) == ("COMPLETED", 3)


def test_jobs_get_their_grace_period_once_after_a_bug():
    events = [*jobs(4, stream=True, **LONG), Event(30, "worker bug", "heartbeat")]
    for seed in range(10):
        host = play(Scenario(events, upload_fault_rate=1, seed=seed)).hosts[0]
        assert host.exit_s - host.met_bug_s < 28


def test_a_feature_that_raises_at_the_start_goes_alone_and_costs_one_start():
    host = played(jobs(1), "feature raises").host
    assert (len(host.engines), host.engines[1].gpus) == (2, 2)
    assert set(FEATURES) - set(host.engines[1].features) == {"pacing"}
    assert host.engines[1].flags["compilation-config"] == host.engines[0].flags["compilation-config"]


def test_a_feature_that_raises_under_a_stream_goes_alone_and_the_stream_goes_on():
    world = played(jobs(1, stream=True, **LONG) + death("feature raises", 20))
    assert (outcomes(world), set(FEATURES) - set(world.host.engines[1].features)) == ([True], {"pacing"})


def test_with_no_evidence_plain_vllm_gets_the_same_plan():
    host = played(jobs(1), "feature segfaults").host
    assert [(engine.gpus, bool(engine.features)) for engine in host.engines] == [(2, True), (2, False)]


def test_what_was_not_at_fault_comes_back_and_what_is_lost_is_a_warning_and_a_metric(caplog):
    world = played(jobs(1), "two cards fail")
    engine = world.host.engines[-1]
    assert (engine.gpus, engine.features, "compilation-config" in engine.flags) == (1, FEATURES, True)
    assert "The context is 40,816 tokens and not the 131,072" in caplog.text
    assert "leaves 1 of its 2 GPUs idle" in caplog.text
    for line in ("idle_gpus 1.0", "lost_context_tokens 90256.0", 'value="1",variable="TENSOR_PARALLEL_SIZE"} 1.0'):
        assert line in metrics_of(world)


def test_a_kill_during_an_attempt_costs_only_that_attempt():
    world = played(jobs(1) + death("killed", 1), "two cards fail")
    assert (outcomes(world), world.host.engines[-1].features, len(world.hosts)) == ([True], FEATURES, 1)


def test_kills_during_a_restart_cost_no_feature():
    world = played(jobs(1, **LONG) + death("killed", 5) + death("killed", 5.4) + death("killed", 5.8))
    assert (outcomes(world), [engine.features for engine in world.host.engines]) == ([True], [FEATURES] * 4)


def test_a_cure_reaches_the_engine():
    world = played(jobs(1), "needs a cure")
    assert (outcomes(world), world.host.engines[-1].server.environ) == ([True], {"VLLM_USE_DEEP_GEMM": "0"})


def test_a_start_that_always_hangs_tells_one_job_within_runpods_limit_and_leaves():
    world = played(jobs(3), "always hangs")
    assert outcomes(world) == [("startup_timeout", True), True, True]
    assert "no progress" in world.jobs[0].failure["message"]
    assert world.jobs[0].deliveries[0].released_s < 420
    assert world.host.exit_s < 600


def test_a_start_that_is_merely_slow_tells_one_job_of_the_limit_and_goes_on():
    world = played(jobs(3), "slow")
    assert (outcomes(world), len(world.hosts)) == ([("startup_timeout", True), True, True], 1)
    assert "RUNPOD_INIT_TIMEOUT=840" in world.jobs[0].failure["fix"]


def test_an_unknown_error_of_the_warm_up_fails_one_job_of_twenty_as_retryable():
    world = played(jobs(20), "warm-up fails")
    assert outcomes(world) == [("engine_dead", True), *[True] * 19]
    assert world.jobs[0].deliveries[0].at_s > 30


def test_a_healthy_worker_gets_the_queue_of_one_that_stands_back():
    world = played(jobs(20), hosts=(HostFaults(("warm-up fails",)), HostFaults()))
    assert outcomes(world) == [True] * 20


def test_an_error_of_the_settings_is_final_once_plain_vllm_has_it_too():
    world = played(jobs(2), "bad setting")
    assert outcomes(world) == [("invalid_config", False)] * 2
    assert world.host.engines[-1].features == ()


def test_a_fault_that_can_pass_is_looked_at_again(monkeypatch):
    prepare, failures = Preparer.prepare, [Failure("disk_full", "It is full.", "Free it.")]

    async def prepare_on_a_full_disk(self):
        if failures:
            raise failures.pop()
        await prepare(self)

    monkeypatch.setattr(Preparer, "prepare", prepare_on_a_full_disk)
    world = play(Scenario(jobs(1) + jobs(1, at_s=70)))
    assert outcomes(world) == [("disk_full", False), True]


def test_a_restart_whose_context_has_shrunk_serves_no_job(monkeypatch):
    class Shrinking(dict):
        contexts = iter([131_072, 65_536])

        def __missing__(self, gpus):
            return next(self.contexts, 131_072)

    monkeypatch.setattr("tests.simulation.engine.CONTEXT_BY_GPUS", Shrinking())
    world = play(Scenario(jobs(1, **LONG) + death("killed", 5)))
    assert (outcomes(world), [engine.steps > 1 for engine in world.hosts[0].engines]) == ([True], [False, False, True])


def test_jobs_that_wait_for_an_adapter_are_at_most_twice_the_slots():
    world = played(jobs(68, adapter="slow", token_s=1))
    assert (outcomes(world), world.host.api.most_held) == ([True] * 68, 8)


def test_a_wait_for_a_slot_counts_in_wait_ms():
    world = played(jobs(1, adapter="slow") + jobs(1, at_s=3, tokens=4, token_s=5), max_concurrency=1)
    assert world.jobs[0].end["output"][0]["worker"]["wait_ms"] == pytest.approx(21_000, abs=100)


def test_long_jobs_after_short_ones_go_to_the_idle_worker():
    events = jobs(400, tokens=1) + jobs(32, **LONG)
    world = played(events, hosts=(HostFaults(), HostFaults()), max_concurrency=16)
    assert max(job.deliveries[0].runs_s[0] for job in world.jobs) < 10


def test_a_job_that_is_delivered_twice_runs_once():
    world = played([*jobs(1, **LONG), Event(5, "deliver again", 0)])
    assert [len(delivery.runs_s) for delivery in world.jobs[0].deliveries] == [1]


@pytest.mark.parametrize(("how", "is_fast"), [("illegal access", False), ("hang", False), ("killed", True)])
def test_a_second_fault_of_the_kernels_leaves_the_fast_mode(how, is_fast):
    events = jobs(1, **LONG) + death(how, 20) + jobs(1, at_s=900, **LONG) + death(how, 905)
    engines = played(events).host.engines
    assert ["compilation-config" in engine.flags for engine in engines] == [True, True, is_fast]


def test_a_kill_that_the_cgroup_has_counted_is_a_lack_of_the_hosts_memory(monkeypatch, caplog):
    monkeypatch.setattr(world_module, "oom_kills", itertools.count().__next__)
    play(Scenario(jobs(1, **LONG) + death("killed", 20)))
    assert "host_out_of_memory" in caplog.text
