"""Waits until a worker of an endpoint's latest release answers. Old workers go on serving during an update."""

import contextlib
import json
import time
from collections import Counter
from dataclasses import dataclass

import httpx2

from vllm_worker.endpoint.api import RefusalError, RunPodApi, refusal
from vllm_worker.endpoint.check import served_names
from vllm_worker.endpoint.client import GATEWAY_HICCUPS, UNFINISHED, EndpointClient
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.planned import INIT_TIMEOUT
from vllm_worker.endpoint.samples import Sample
from vllm_worker.endpoint.settings import Json
from vllm_worker.endpoint.smoke import Say, smoke
from vllm_worker.endpoint.workers import THROTTLED, are_all_throttled, first_cause, has_unhealthy, of_this_release
from vllm_worker.failures import CODES, Code, Failure, quoted
from vllm_worker.jobs import routes
from vllm_worker.startup.time_limit import DEFAULT_LIMIT_S

_FIRST_POLL_S = 0.5
_SLOWEST_POLL_S = 5  # RunPod allows a user 7,200 requests an hour
_FIRST_PULL_S = 900  # of the image, beside the start
_HELD_OPEN_S = 30  # a load balancer wakes a worker for a request that waits
_BETWEEN_LOGS_S = 10
_MOST_LOGS_READ = 2
_BETWEEN_REMINDERS_S = 30
_AFTER_AN_OLD_ANSWER_S = 10  # asking all the time would keep the old worker from going idle, and so from being replaced
_MAX_STUCK_S = 120  # with all workers throttled, or all unhealthy
_MAX_RESUMING_S = 90  # for which RunPod may go on calling an endpoint paused
_WRONG_ANSWERS = 2  # just after an update, RunPod may not yet have marked a worker as stale


class BrokenReleaseError(Exception):
    """Its workers fail, and waiting will not mend that."""

    def __init__(self, cause: Failure) -> None:
        self.cause = cause


@dataclass(frozen=True)
class ListOfModels:
    worker: str | None
    models: tuple[str, ...] = ()
    failure: Failure | None = None


def is_of_this_release(answer: ListOfModels, workers: list[Json]) -> bool:
    """An answer from nobody who is known counts only if no stale worker could have given it."""
    is_stale = {worker["id"]: worker.get("isStale") for worker in workers}
    if answer.worker in is_stale:
        return not is_stale[answer.worker]
    return not _is_an_old_one_up(workers)


def _is_an_old_one_up(workers: list[Json]) -> bool:
    return any(worker.get("isStale") and worker["status"] in ("RUNNING", "IDLE") for worker in workers)


def flaw_of(answer: ListOfModels, model: str | None) -> Failure | None:
    if answer.failure or model is None or model.lower() in map(str.lower, answer.models):
        return answer.failure
    message = f"The new release serves {quoted(', '.join(answer.models), 200)}, not {quoted(model, 200)}."
    return Failure(Code.INVALID_CONFIG, message, "Check MODEL_NAME, and whether the image has a model baked in.")


def progress(workers: list[Json]) -> str:
    new = Counter(worker["status"].lower() for worker in of_this_release(workers))
    old = len(workers) - new.total()
    states = ", ".join(f"{count} {status}" for status, count in sorted(new.items())) or "none yet"
    hint = ""
    if "initializing" in new:
        hint = " A host's first pull of the image takes about five minutes."
    elif "throttled" in new:
        hint = " RunPod has no free GPU just now."
    return f"New workers: {states}{f'; {old} of the old release' if old else ''}.{hint}"


def confirm(api: RunPodApi, released: LiveEndpoint, timeout_s: float | None, say: Say) -> Sample:
    """Returns the sample of its task once the release has passed the checks of `smoke`. Raises as Rollout.wait does."""
    endpoint = released.endpoint
    stated_s = endpoint.env.get(INIT_TIMEOUT, "")
    timeout_s = timeout_s or _FIRST_PULL_S + (int(stated_s) if stated_s.isdecimal() else DEFAULT_LIMIT_S)
    needs_tools = "TOOL_CALL_PARSER" in endpoint.settings
    with released.client(api.key) as client:
        rollout = Rollout(api, released.id, client, say, is_queue=endpoint.is_queue)
        rollout.wait(next(iter(served_names(endpoint)), None), timeout_s)
        outcome = smoke(client, timeout_s, say, needs_tools=needs_tools)
        # An old worker may have failed the check, and one failure is too little to take a release back.
        is_tried_again = outcome.is_the_workers_fault and rollout.outlast_the_old_workers(timeout_s)
        if is_tried_again:
            outcome = smoke(client, timeout_s, say, needs_tools=needs_tools)
    if outcome.sample:
        return outcome.sample
    failure = Failure(Code.INTERNAL_ERROR, f"A check has failed: {outcome.reason}", "See what the check names.")
    if is_tried_again and outcome.is_the_workers_fault:
        raise BrokenReleaseError(failure)
    raise failure


class Rollout:
    def __init__(self, api: RunPodApi, endpoint_id: str, client: EndpointClient, say: Say, *, is_queue: bool) -> None:
        self._say = say
        self._api = api
        self._id = endpoint_id
        self._client = client
        self._is_queue = is_queue
        self._job: str | None = None
        self._began_s = time.monotonic()
        self._said = ""
        self._said_at_s = 0.0
        self._read_logs_at_s = 0.0
        self._states: set[str] = set()
        self._states_since_s = 0.0
        self._has_quoted_a_pause = False
        self._refused_pulls: set[str] = set()  # the workers whose logs ended in one when they were last read

    def wait(self, model: str | None, timeout_s: float) -> None:
        """Raises BrokenReleaseError, or a Failure that leaves open whether the release works."""
        try:
            self._wait(model, timeout_s)
        finally:
            if self._job:  # or it would wake a worker long after anyone cares
                self._client.cancel(self._job)

    def outlast_the_old_workers(self, timeout_s: float) -> bool:
        """Returns whether they are gone."""
        while _is_an_old_one_up(workers := self._api.workers(self._id)):
            if self._elapsed_s > timeout_s:
                return False
            self._report(workers)
            self._pause()
        return True

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    def _pause(self) -> None:
        time.sleep(min(_SLOWEST_POLL_S, _FIRST_POLL_S + self._elapsed_s / 10))

    def _wait(self, model: str | None, timeout_s: float) -> None:
        flaws: list[Failure] = []
        ask_at_s = 0.0
        workers = self._api.workers(self._id)
        while self._elapsed_s < timeout_s:
            answer = self._ask(timeout_s - self._elapsed_s) if self._elapsed_s >= ask_at_s else None
            before = workers
            workers = self._api.workers(self._id)
            if answer and is_of_this_release(answer, before) and is_of_this_release(answer, workers):
                flaw = flaw_of(answer, model)
                if flaw is None:
                    return
                flaws.append(flaw)
                if sum(not each.retryable for each in flaws) == _WRONG_ANSWERS:
                    raise BrokenReleaseError(flaw)
            elif answer:
                ask_at_s = self._elapsed_s + _AFTER_AN_OLD_ANSWER_S
            self._report(workers)
            self._raise_if_hopeless(of_this_release(workers))
            self._pause()
        new_workers = of_this_release(workers)
        if flaws or has_unhealthy(new_workers):
            raise BrokenReleaseError(flaws[-1] if flaws else self._cause_of_crashes(new_workers))
        cause = first_cause(self._api, self._id, new_workers)
        if cause and not (cause.retryable or cause.cause.healed):
            raise BrokenReleaseError(cause)
        message = f"No worker of the new release has answered in {timeout_s:.0f} s. {progress(workers)}"
        fix = "Run the command again to go on waiting, or raise --timeout."
        raise cause or Failure(Code.STARTUP_TIMEOUT, message, fix)

    def _cause_of_crashes(self, workers: list[Json]) -> Failure:
        message = "The new release's workers are unhealthy, and their logs show no known cause."
        unknown = Failure(Code.INTERNAL_ERROR, message, "Read the endpoint's log in RunPod's console.")
        return first_cause(self._api, self._id, workers) or unknown

    def _report(self, workers: list[Json]) -> None:
        line = progress(workers)
        if line != self._said or self._elapsed_s - self._said_at_s > _BETWEEN_REMINDERS_S:
            self._say(f"{self._elapsed_s:4.0f} s {line}")
            self._said = line
            self._said_at_s = self._elapsed_s

    def _raise_if_hopeless(self, workers: list[Json]) -> None:
        """A worker that is starting may yet mend what its log shows, and another host may not share a host's fault."""
        states = {worker["status"] for worker in workers}
        if states != self._states:
            self._states = states
            self._states_since_s = self._elapsed_s
        is_stuck = self._elapsed_s - self._states_since_s > _MAX_STUCK_S
        if is_stuck and are_all_throttled(workers):
            raise THROTTLED
        if is_stuck and states - {"THROTTLED"} == {"UNHEALTHY"}:
            raise BrokenReleaseError(self._cause_of_crashes(workers))
        if self._elapsed_s < self._read_logs_at_s:
            return
        in_doubt = [worker for worker in workers if worker["status"] in ("INITIALIZING", "UNHEALTHY")]
        for worker in sorted(in_doubt, key=lambda worker: worker["status"] != "UNHEALTHY")[:_MOST_LOGS_READ]:
            self._raise_for_a_lasting_cause(worker)
            self._read_logs_at_s = self._elapsed_s + _BETWEEN_LOGS_S

    def _raise_for_a_lasting_cause(self, worker: Json) -> None:
        """A pull is tried again, so its refusal must still be the last word at the next look."""
        failure = first_cause(self._api, self._id, [worker])
        was_refused = worker["id"] in self._refused_pulls
        self._refused_pulls.discard(worker["id"])
        if failure is None or failure.retryable:
            return
        is_of_the_pull = failure.cause.phase == "pull"
        if worker["status"] == "UNHEALTHY" or (is_of_the_pull and was_refused):
            raise BrokenReleaseError(failure)
        if is_of_the_pull:
            self._refused_pulls.add(worker["id"])

    def _ask(self, left_s: float) -> ListOfModels | None:
        """Returns None while there is no answer. A cold load balancer says 400 after two minutes, which is none."""
        if not self._is_queue:
            listed = self._call(f"/openai{routes.MODELS}", timeout_s=min(_HELD_OPEN_S, left_s))
            return _answer(listed.get("workerId"), listed)
        if self._job is None:
            self._job = self._call("/run", {"input": {"openai_route": routes.MODELS}}).get("id")
            return None
        job = self._call(f"/status/{self._job}")
        if job.get("status") in (None, *UNFINISHED):
            return None
        self._job = None
        if job["status"] == "CANCELLED":  # by someone who has purged the queue
            return None
        output = job.get("output")
        reply = output[0] if output and isinstance(output, list) else output
        with contextlib.suppress(KeyError, ValueError, TypeError):
            reply = {"error": json.loads(job["error"])}
        message = f"A job ended as {job['status']}: {quoted(job.get('error', 'it lists no model'), 300)}."
        unexplained = Failure(Code.INTERNAL_ERROR, message, f"Run: vllm-worker diagnose --endpoint {self._id}")
        return _answer(job.get("workerId"), reply) or ListOfModels(job.get("workerId"), failure=unexplained)

    def _call(self, path: str, body: Json | None = None, timeout_s: float = _HELD_OPEN_S) -> Json:
        """A request that fails on the way gives an empty reply, as it is made again a moment later."""
        try:
            with self._client.within(timeout_s):
                response = self._client.send(path, body)
            if self._is_queue and response.is_client_error and response.status_code not in GATEWAY_HICCUPS:
                raise refusal(response)
            reply = response.json()
        except (httpx2.TransportError, TimeoutError, ValueError):
            return {}
        except RefusalError as refused:
            if refused.http_status != httpx2.codes.CONFLICT or self._elapsed_s > _MAX_RESUMING_S:
                raise
            if not self._has_quoted_a_pause:
                self._say(f"{refused.message}\nThat can last a while after its workers are raised; waiting.")
            self._has_quoted_a_pause = True
            return {}
        of_a_load_balancer = {"workerId": response.headers.get("X-Runpod-Worker-Id")}
        return of_a_load_balancer | reply if isinstance(reply, dict) else {}


def _answer(worker: str | None, reply: object) -> ListOfModels | None:
    match reply:
        case {"data": list(models)}:
            return ListOfModels(worker, tuple(model["id"] for model in models))
        case {"error": {"code": str(code), "message": str(message), "fix": str(fix), **more}} if code in CODES:
            is_retryable = bool(more.get("retryable"))
            failure = Failure(Code(code), message, fix, recurs=not is_retryable, may_pass_elsewhere=is_retryable)
            return ListOfModels(worker, failure=failure)
    return None
