"""Waits until a worker of an endpoint's latest release answers. Old workers go on serving during an update."""

import contextlib
import json
import time
from collections import Counter
from dataclasses import dataclass

import httpx2

from vllm_worker.endpoint.api import Json, RunPodApi
from vllm_worker.endpoint.workers import THROTTLED, are_all_throttled, first_cause, of_this_release
from vllm_worker.failures import CODES, Code, Failure, quoted
from vllm_worker.jobs import routes

_POLL_S = 1
_HELD_OPEN_S = 30  # a load balancer wakes a worker for a request that waits
_BETWEEN_LOGS_S = 10
_BETWEEN_REMINDERS_S = 30
_AFTER_AN_OLD_ANSWER_S = 10  # asking all the time would keep the old worker from going idle, and so from being replaced
_MOST_THROTTLED_S = 120
_WRONG_ANSWERS = 2  # just after an update, RunPod may not yet have marked a worker as stale


@dataclass(frozen=True)
class Answer:
    worker: str | None  # a load balancer does not say
    models: tuple[str, ...] = ()
    failure: Failure | None = None


def is_of_this_release(answer: Answer, workers: list[Json]) -> bool:
    """An answer from nobody who is known counts only if no stale worker could have given it."""
    is_stale = {worker["id"]: worker.get("isStale") for worker in workers}
    if answer.worker in is_stale:
        return not is_stale[answer.worker]
    return not _is_an_old_one_up(workers)


def _is_an_old_one_up(workers: list[Json]) -> bool:
    return any(worker.get("isStale") and worker["status"] in ("RUNNING", "IDLE") for worker in workers)


def flaw_of(answer: Answer, model: str | None) -> Failure | None:
    if answer.failure or model is None or model.lower() in map(str.lower, answer.models):
        return answer.failure
    message = f"The new release serves {quoted(', '.join(answer.models), 200)}, not {quoted(model, 200)}."
    return Failure(Code.INVALID_CONFIG, message, "A model that is baked into the image wins. Use an image without one.")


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


class Rollout:
    def __init__(self, api: RunPodApi, endpoint_id: str, client: httpx2.Client, *, is_queue: bool) -> None:
        """`client` is for the endpoint's own URL."""
        self._api = api
        self._id = endpoint_id
        self._client = client
        self._is_queue = is_queue
        self._job: str | None = None
        self._began_s = time.monotonic()
        self._said = ""
        self._said_at_s = self._read_logs_at_s = self._unthrottled_at_s = 0.0

    def wait(self, model: str | None, timeout_s: float) -> None:
        """Raises Failure with the cause."""
        try:
            self._wait(model, timeout_s)
        finally:
            if self._job:  # or it would wake a worker long after anyone cares
                self._call("POST", f"/cancel/{self._job}")

    def outlast_the_old_workers(self, timeout_s: float) -> bool:
        """Returns whether there were any to wait for."""
        were_up = False
        while self._elapsed_s < timeout_s and _is_an_old_one_up(workers := self._api.workers(self._id)):
            were_up = True
            self._report(workers)
            time.sleep(_POLL_S)
        return were_up

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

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
                    raise flaw
            elif answer:
                ask_at_s = self._elapsed_s + _AFTER_AN_OLD_ANSWER_S
            self._report(workers)
            self._raise_if_hopeless(of_this_release(workers))
            time.sleep(_POLL_S)
        message = f"No worker of the new release has answered in {timeout_s:.0f} s. {progress(workers)}"
        timed_out = Failure(
            Code.STARTUP_TIMEOUT, message, "Run the command again to go on waiting, or raise --timeout."
        )
        raise first_cause(self._api, self._id, of_this_release(workers)) or (flaws[-1] if flaws else timed_out)

    def _report(self, workers: list[Json]) -> None:
        line = progress(workers)
        if line != self._said or self._elapsed_s - self._said_at_s > _BETWEEN_REMINDERS_S:
            print(f"{self._elapsed_s:4.0f} s {line}", flush=True)
            self._said = line
            self._said_at_s = self._elapsed_s

    def _raise_if_hopeless(self, workers: list[Json]) -> None:
        """A worker that is starting may yet mend what its log shows, and another host may not share a host's fault."""
        if not are_all_throttled(workers):
            self._unthrottled_at_s = self._elapsed_s
        elif self._elapsed_s - self._unthrottled_at_s > _MOST_THROTTLED_S:
            raise THROTTLED
        if self._elapsed_s < self._read_logs_at_s:
            return
        for worker in (worker for worker in workers if worker["status"] in ("INITIALIZING", "UNHEALTHY")):
            failure = first_cause(self._api, self._id, [worker])
            self._read_logs_at_s = self._elapsed_s + _BETWEEN_LOGS_S
            has_given_up = worker["status"] == "UNHEALTHY"
            if failure and not failure.retryable and (has_given_up or failure.cause.phase == "pull"):
                raise failure

    def _ask(self, left_s: float) -> Answer | None:
        """Returns None while there is no answer. A cold load balancer says 400 after two minutes, which is none."""
        if not self._is_queue:
            return _answer(None, self._call("GET", f"/openai{routes.MODELS}", timeout=min(_HELD_OPEN_S, left_s)))
        if self._job is None:
            self._job = self._call("POST", "/run", json={"input": {"openai_route": routes.MODELS}}).get("id")
            return None
        job = self._call("GET", f"/status/{self._job}")
        if job.get("status") not in ("COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"):
            return None
        self._job = None
        reply = (job.get("output") or [{}])[0] if isinstance(job.get("output"), list) else job.get("output")
        with contextlib.suppress(KeyError, ValueError, TypeError):
            reply = {"error": json.loads(job["error"])}
        message = f"A job ended as {job['status']}: {quoted(job.get('error', 'it lists no model'), 300)}."
        unexplained = Failure(Code.INTERNAL_ERROR, message, f"Run: vllm-worker diagnose --endpoint {self._id}")
        return _answer(job.get("workerId"), reply) or Answer(job.get("workerId"), failure=unexplained)

    def _call(self, method: str, path: str, *, json: Json | None = None, timeout: float = _HELD_OPEN_S) -> Json:
        """A request that fails on the way gives an empty reply, as it is made again a moment later."""
        try:
            response = self._client.request(method, path, json=json, timeout=timeout)
            if response.status_code in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
                message = f"The endpoint refused RUNPOD_API_KEY (HTTP {response.status_code})."
                raise Failure(Code.INVALID_CONFIG, message, "Use a key that may call this endpoint.")
            reply = response.json()
        except (httpx2.TransportError, ValueError):
            return {}
        return reply if isinstance(reply, dict) else {}


def _answer(worker: str | None, reply: object) -> Answer | None:
    match reply:
        case {"data": list(models)}:
            return Answer(worker, tuple(model["id"] for model in models))
        case {"error": {"code": str(code), "message": str(message), "fix": str(fix), **more}} if code in CODES:
            is_retryable = bool(more.get("retryable"))
            failure = Failure(code, message, fix, recurs=not is_retryable, may_pass_elsewhere=is_retryable)
            return Answer(worker, failure=failure)
    return None
