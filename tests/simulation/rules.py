"""What must hold after any run. docs/internals/recovery.md states the four rules."""

import json

from tests.simulation.engine import BROKEN_FEATURE, CONTEXT_BY_GPUS
from tests.simulation.scenario import POISONS
from vllm_worker.config.features import FEATURES
from vllm_worker.startup.time_limit import DEFAULT_LIMIT_S
from vllm_worker.supervision.supervisor import State

_DEATHS_LIKE_A_POISON = ("bug", "illegal access", "oom", "stuck", "feature raises")
_NEVER_STARTS = ("always hangs", "warm-up fails", "bad setting", "no gpu")
_LOSING_UPLOAD_FAULTS = ("lost", "answer lost", "hangs")
_EXIT_S = 15  # after a bug, or after the grace period
_STAND_BACK_S = 35


def breaches(world):
    """Gives a sentence for each."""
    found = [f"{job.id} never ends" for job in world.unfinished]
    found += [f"host {world.hosts.index(host)} neither serves nor exits" for host in world.unsettled]
    found += [f"a task has no owner: {task.get_coro().__qualname__}" for task in world.stray_tasks]
    found += [f"nobody handles this: {error['message']} {error.get('exception')!r}" for error in world.loop_errors]
    found += world.queue.complaints
    found += [f"{job.id} was handed over, and is dropped" for host in world.hosts for job in host.api.dropped]
    for job in world.jobs:
        for delivery in job.deliveries:
            found += [f"{job.id} {breach}" for breach in _of_a_delivery(world, job, delivery)]
    for number, host in enumerate(world.hosts):
        checks = (_serves_or_leaves, _changes_only_what_was_at_fault, _holds_few_jobs)
        found += [f"host {number} {breach}" for check in checks for breach in check(world, host)]
    return found


def failure_in(end):
    return json.loads(end["error"]) if "error" in end else None


def _of_a_delivery(world, job, delivery):
    if len([each for each in job.deliveries if each.host is delivery.host]) > job.times_sent:
        yield "runs twice, as it was delivered twice"
        return
    if delivery.ends and failure_in(delivery.ends[0]) and job.times_sent + job.times_repeated > 1:
        return  # to the worker that is a /retry, so it may have run again
    yield from _ends_once(world, job, delivery)
    if job.request.stream and job.request.kind != "malformed":
        yield from _has_the_right_tokens(delivery.chunks, None)
    if not delivery.ends:
        return
    failure = failure_in(delivery.ends[0])
    if failure is None:
        yield from _is_answered_rightly(job, delivery)
    elif failure["retryable"]:
        yield from _had_to_fail(world, job, delivery, failure)
    else:
        yield from _is_rightly_blamed(world, job, delivery, failure)


def _ends_once(world, job, delivery):
    if any(end != delivery.ends[0] for end in delivery.ends):
        yield "ends twice"
    if not delivery.ends and job.status != "CANCELLED":
        yield "gets no end"
    was_cut_off = delivery.host.exit_s is not None and delivery.host.exit_s - delivery.released_s < 1
    is_lost = delivery.ends and not delivery.has_reported and job.status != "CANCELLED"
    if is_lost and not was_cut_off and len(delivery.ends) < 10:
        yield "gives up its result too soon"
    deaths = [engine for engine in delivery.host.engines if engine.death]
    if len(delivery.runs_s) > (len(deaths) + 1 if world.settings.max_job_replays else 1):
        yield "runs twice on one engine, or is replayed against the setting"


def _events(chunks):
    lines = [line for chunk in chunks for line in chunk.split("\n") if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def _text(events):
    return "".join(choice["text"] for event in events for choice in event.get("choices", ()))


def _has_the_right_tokens(chunks, count):
    events = _events(chunks)
    positions = [int(token) // 1000 for token in _text(events).split()]
    if positions != list(range(len(positions) if count is None else count)):
        yield f"has the tokens {positions}"
    if len({event["id"] for event in events if "id" in event}) > 1:
        yield "changes its id"


def _is_answered_rightly(job, delivery):
    request = job.request
    output = delivery.ends[0]["output"]
    if request.kind in (*POISONS, "malformed"):
        yield "is answered, though no engine can"
    elif request.stream:
        yield from _has_the_right_tokens(output, request.tokens)
        if _text(_events(output)) != _text(_events(delivery.chunks)):
            yield "says one thing in its stream, and another in its result"
    else:
        yield from _has_the_right_tokens([f"data: {json.dumps(output[0])}"], request.tokens)
        waited_s = delivery.runs_s[0] - delivery.at_s
        if not _deaths_during(delivery) and output[0]["worker"]["wait_ms"] < 1000 * waited_s - 5:
            yield f"leaves some of its {waited_s:.2f} s out of wait_ms"


def _lost_engines(host):
    return [engine for engine in host.engines if engine.death]


def _deaths_during(delivery):
    """Of the engines that served at some time while the worker held the job."""
    served = [engine for engine in delivery.host.engines if engine.ready_s is not None]
    following = [engine.ready_s for engine in served[1:]] + [float("inf")]
    pairs = zip(served, following, strict=False)
    during = [engine for engine, next_s in pairs if engine.ready_s <= delivery.released_s and next_s > delivery.at_s]
    return [engine.death for engine in during if engine.death]


def _had_to_fail(world, job, delivery, failure):
    """A job fails as retryable only for one of the reasons that the manual gives."""
    host = delivery.host
    code, message = failure["code"], failure["message"]
    if code == "internal_error":
        could_not_upload = set(delivery.upload_faults) & set(_LOSING_UPLOAD_FAULTS) or len(delivery.upload_faults) >= 10
        lost_a_chunk = "uploaded" in message and could_not_upload
        is_justified = lost_a_chunk or (host.met_bug_s and "ZeroDivisionError" in message)
    elif code == "worker_stopping":
        is_justified = host.told_to_stop_s or host.supervisor.failure
    elif code == "worker_busy":
        is_justified = host.lacks_descriptors_until_s
    elif code == "gpu_fault" and host.is_sick:
        is_justified = True
    elif "cannot be continued" in message:
        is_justified = not job.request.can_resume or any("resume" not in each.features for each in host.engines)
    elif code == "request_timeout":
        is_justified = False
    elif "limit for a start" in message:
        is_justified = delivery.at_s - host.born_s - host.paused_unnoticed_s > DEFAULT_LIMIT_S - 31
    elif host.supervisor.failure and host.exit_s - delivery.released_s < _STAND_BACK_S + 70:
        is_justified = True  # the worker gave up, and `_serves_or_leaves` judges that
    else:
        max_replays = world.settings.max_job_replays
        has_had_its_replays = not max_replays or _replays_it_may_have_cost(world, delivery) > max_replays
        is_justified = job.request.kind in POISONS or has_had_its_replays or _has_several_poisons(world)
        is_justified = is_justified or _could_not_be_tried(delivery)
    if not is_justified:
        yield f"fails for no good reason: {code}: {message}"


def _could_not_be_tried(delivery):
    """A job that two deaths accuse fails as retryable if the worker cannot send the trial that would prove it."""
    lacked_descriptors = (delivery.host.lacks_descriptors_until_s or 0) > delivery.released_s
    return lacked_descriptors and len(_deaths_during(delivery)) >= 2


def _replays_it_may_have_cost(world, delivery):
    """A poison that is found costs a replay until then. A death beside it may also mislead the search for it once."""
    deaths = _deaths_during(delivery)
    found = {death.culprit for death in deaths if _was_blamed(world, death.culprit)}
    others = [death for death in deaths if death.culprit not in found]
    misleading = [death for death in others if death.how != "ecc" and found]
    return len(found) + len(others) + len(misleading)


def _was_blamed(world, job_id):
    failure = job_id and world.queue.jobs[job_id].failure
    return bool(failure) and not failure["retryable"]


def _has_several_poisons(world):
    return len([job for job in world.jobs if job.request.kind in POISONS]) > world.settings.max_job_replays


def _is_rightly_blamed(world, job, delivery, failure):
    host = delivery.host
    if failure["code"] == "invalid_request":
        is_right = job.request.kind == "malformed"
    elif failure["status"] == 500:
        is_right = "bad setting" in host.faults.start
    else:
        # Two faults of one kind under one request cannot be told from a poison.
        twins = [other.id for other in world.jobs if other.request == job.request]
        deaths = [engine.death for engine in host.engines if engine.death and engine.ready_s]
        is_unlucky = len([death for death in deaths if death.how in (*_DEATHS_LIKE_A_POISON, "hang", "stopped")]) >= 2
        was_present = any(set(twins) & set(death.victims) or death.how in ("stuck", "stopped") for death in deaths)
        has_other_cause = any(death.culprit is None for death in deaths if death.how != "killed")
        is_right = job.request.kind in POISONS or (is_unlucky and was_present and has_other_cause)
    if not is_right:
        yield f"is wrongly blamed: {failure['code']}: {failure['message']}"


def _serves_or_leaves(world, host):
    if host.exit_s is None:
        yield "does not exit"
        return
    if host.told_to_stop_s and host.exit_s > host.told_to_stop_s + world.settings.shutdown_grace_period + _EXIT_S:
        yield "is slow to stop"
    if host.met_bug_s and (host.exit_code != 1 or host.exit_s > host.met_bug_s + _STAND_BACK_S + _EXIT_S):
        yield "does not exit with 1 soon after a bug"
    if any(engine.was_killed_while_well for engine in host.engines):
        yield "kills an engine that is well"

    # A poll means that it serves, or that it tells a job why not.
    if min(host.api.first_poll_s or host.exit_s, host.exit_s) > host.born_s + DEFAULT_LIMIT_S:
        yield "is silent beyond RunPod's limit"

    has_served = any(engine.ready_s for engine in host.engines)
    gave_up = host.supervisor.failure is not None and not host.met_bug_s
    deaths = [engine.death for engine in _lost_engines(host)]
    if gave_up and not deaths and not set(host.faults.start) & set(_NEVER_STARTS):
        yield "gives up with no fault"
    could_start = len(host.faults.start) <= 1 and not set(host.faults.start) & set(_NEVER_STARTS)
    was_disturbed = len([death for death in deaths if death.how == "killed"]) > 1 or "slow" in host.faults.start
    if gave_up and not has_served and could_start and not was_disturbed:
        yield "gives up on a start that could be mended"
    if host.supervisor.state is State.REFUSING and "bad setting" not in host.faults.start:
        yield f"blames the deployment for {host.faults.start}"

    blamed = {job.request for job in world.jobs for each in job.deliveries if each.host is host and _is_blame(each)}
    if host.is_sick and len([request for request in blamed if request.kind not in POISONS]) > 1:
        yield "is sick, and blames more than one request"


def _is_blame(delivery):
    failure = delivery.ends and failure_in(delivery.ends[0])
    return failure and failure["code"] == "gpu_fault" and not failure["retryable"]


_MAY_BE_THE_MODES = ("illegal access", "hang", "stuck", "stopped")


def _changes_only_what_was_at_fault(world, host):
    faults = set(host.faults.start)
    deaths = {engine.death.how for engine in _lost_engines(host)}
    served = [engine for engine in host.engines if engine.ready_s]
    faults_of_kernels = [engine for engine in _lost_engines(host) if engine.death.how in _MAY_BE_THE_MODES]
    kills = [engine for engine in _lost_engines(host) if engine.death.how == "killed" and not engine.ready_s]
    if len(faults - {"slow"}) > 1 or len(kills) > 1:  # then a guess that did not help cannot always be told
        faults |= {"feature segfaults", "two cards fail", "compile choice fails"}

    for engine in served:
        dropped = set(FEATURES) - set(engine.features)
        may_drop = {BROKEN_FEATURE} if "feature raises" in faults | deaths else set()
        if not dropped <= may_drop and "feature segfaults" not in faults:
            yield f"drops the features {sorted(dropped)}"
        if engine.gpus != 2 and "two cards fail" not in faults:
            yield "leaves a card idle"
        may_leave_fast = "compile choice fails" in faults or len(faults_of_kernels) >= 2
        if "compilation-config" not in engine.flags and not may_leave_fast:
            yield "compiles"
        if "max-num-seqs" in engine.flags and "needs memory" not in faults and "oom" not in deaths:
            yield "shrinks the batch"
        if CONTEXT_BY_GPUS[engine.gpus] != CONTEXT_BY_GPUS[served[0].gpus]:
            yield "changes its context"

    has_one_broken_feature = faults in ({"feature raises"}, {"feature segfaults"}) and not deaths & {
        "killed",
        "disk full",
    }
    if has_one_broken_feature and served and host.engines.index(served[0]) > 1:
        yield "spends more than one further start on a broken feature"


def _holds_few_jobs(world, host):
    if host.api.most_held > (2 + host.clock.wakings) * world.settings.max_concurrency:  # old polls may yet deliver
        yield f"holds {host.api.most_held} jobs"
    if _lost_engines(host) or host.clock.wakings or any(job.request.adapter for job in world.jobs):
        return
    for job in world.jobs:
        for delivery in job.deliveries:
            if delivery.host is host and delivery.runs_s and delivery.runs_s[0] > delivery.at_s + 0.01:
                yield f"takes {job.id} before it can begin"
