"""Calls to an endpoint's own URL: RunPod's job API, and the routes behind its gateway."""

import contextlib
import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
import tenacity

from vllm_worker.config.access import is_loopback
from vllm_worker.config.values import unquote
from vllm_worker.endpoint.api import RefusalError, patiently, refusal
from vllm_worker.endpoint.settings import Json
from vllm_worker.failures import Code, Failure, invalid_request

GATEWAY_HICCUPS = (429, 500, 502, 503, 504, 520, 524)
UNFINISHED = ("IN_QUEUE", "IN_PROGRESS")
_REFUSALS = (401, 402, 403, 409)
_POLL_S = 0.5
_USUAL_TIMEOUT_S = 30


class CheckError(Exception):
    """The endpoint's answer is wrong."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


def names_a_host(typed: str) -> bool:
    return bool(re.search(r"[:/]|^localhost$|^[\w.-]+\.[a-zA-Z]{2,}$|^[\d.]+$", unquote(typed)))


def is_an_id(text: str) -> bool:
    """Those of RunPod's own vLLM form begin with `vllm-`."""
    return bool(re.fullmatch(r"(vllm-)?[a-z0-9]{8,}", text)) and text != "localhost"


def base_url(typed: str) -> str:
    """Takes an endpoint's id, or any of its URLs."""
    url = re.sub(r"/(run|runsync|health|openai(/v1.*)?|v1(/.*)?)$", "", unquote(typed).rstrip("/"))
    if "://" in url:
        return url
    if is_an_id(url):
        return f"https://api.runpod.ai/v2/{url}"
    return f"{'http' if _is_loopback(url) else 'https'}://{url}"


def _is_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url if "://" in url else f"//{url}").hostname or "")


def is_from_the_worker(response: httpx2.Response) -> bool:
    return '"retryable"' in response.text


def _is_a_hiccup(response: httpx2.Response) -> bool:
    return response.status_code in GATEWAY_HICCUPS and response.headers.get("x-should-retry") != "false"


def is_runpods(url: str) -> bool:
    """Says whether the account's key may go there. A Pod's proxy is anyone's server."""
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.runpod.ai")


def events_of(response: httpx2.Response) -> Iterator[Json | None]:
    """None stands for the closing [DONE]."""
    response.headers["content-type"] = "text/event-stream"  # RunPod's gateway does not always say so
    for event in httpx2.EventSource(response):
        yield None if event.data == "[DONE]" else json.loads(event.data)


def choices_in(events: Iterable[Json | None]) -> list[Json]:
    return [choice for event in events if event for choice in event.get("choices") or ()]


class EndpointClient:
    def __init__(self, url: str, runpods_key: str | None, own_key: str | None = None) -> None:
        if not re.fullmatch(r"[ -~]*", f"{runpods_key}{own_key}"):
            raise invalid_request("The key has a character that no HTTP header can hold.", "Copy it again, whole.")
        headers = {"Authorization": f"Bearer {runpods_key}"} if runpods_key else {}
        if own_key:
            headers["x-api-key"] = own_key
        self._http = httpx2.Client(base_url=url, headers=headers, trust_env=not _is_loopback(url))
        self._deadline_s: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """After so long, calls raise TimeoutError or one of httpx2's time-outs."""
        self._deadline_s = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline_s = None

    def _time_left_s(self) -> float:
        if self._deadline_s is None:
            return _USUAL_TIMEOUT_S
        if time.monotonic() >= self._deadline_s:
            raise TimeoutError
        return self._deadline_s - time.monotonic()

    def send(self, path: str, body: Json | None = None) -> httpx2.Response:
        """Tries once. Raises RefusalError for what RunPod would refuse again."""
        response = self._http.request("GET" if body is None else "POST", path, json=body, timeout=self._time_left_s())
        if response.status_code == httpx2.codes.UNAUTHORIZED and is_from_the_worker(response):
            fix = (
                "Give smoke the endpoint's name, or the worker's API_KEY as --key. If that is a secret, export API_KEY."
            )
            raise RefusalError(Code.INVALID_CONFIG, "The worker answers, but the key was refused.", fix)
        if response.status_code in _REFUSALS and not is_from_the_worker(response):
            raise refusal(response)
        return response

    def send_patiently(self, path: str, body: Json | None = None) -> httpx2.Response:
        """It asks again after a gateway's hiccup. At worst, that runs a tiny job twice."""
        return patiently(tenacity.retry_if_result(_is_a_hiccup))(self.send, path, body)

    def ask(self, path: str, body: Json | None = None) -> Any:
        response = self.send_patiently(path, body)
        if not (response.is_success or is_from_the_worker(response) or path.startswith("/openai")):
            raise refusal(response)
        expect(response.is_success, f"HTTP {response.status_code} {response.text[:600]}")
        return response.json()

    def stream(self, path: str, body: Json) -> contextlib.AbstractContextManager[httpx2.Response]:
        return self._http.stream("POST", path, json=body, timeout=self._time_left_s())

    @contextlib.contextmanager
    def job(self, job_input: Json) -> Iterator[str]:
        """Yields its id. One that is given up is cancelled, or it would wake a worker long after anyone cares."""
        job_id = self.ask("/run", {"input": job_input})["id"]
        try:
            yield job_id
        except BaseException:
            self.cancel(job_id)
            raise

    def cancel(self, job_id: str) -> None:
        with contextlib.suppress(httpx2.HTTPError):
            self._http.post(f"/cancel/{job_id}", timeout=_USUAL_TIMEOUT_S)

    def run_job(self, job_input: Json) -> Any:
        """Returns the finished job."""
        job = {"status": "IN_QUEUE"}
        try:
            with self.job(job_input) as job_id:
                while job["status"] in UNFINISHED:
                    time.sleep(_POLL_S)
                    job = self.ask(f"/status/{job_id}")
        except (TimeoutError, httpx2.TimeoutException):
            if job["status"] == "IN_QUEUE":
                raise self._no_worker() from None
            raise
        return job

    def _no_worker(self) -> Failure:
        workers = {}
        with contextlib.suppress(httpx2.HTTPError, ValueError, KeyError):
            workers = self._http.get("/health", timeout=_USUAL_TIMEOUT_S).json()["workers"]
        message = "No worker took the job in time, so it was cancelled."
        if workers.get("initializing"):
            return Failure(Code.STARTUP_TIMEOUT, f"{message} One is still starting.", "Try again, or raise --timeout.")
        if workers.get("unhealthy"):
            return Failure(Code.STARTUP_TIMEOUT, f"{message} Workers are unhealthy.", "Run vllm-worker diagnose.")
        if workers.get("running"):
            return Failure(Code.WORKER_BUSY, f"{message} All are busy, or loading the model.", "Raise --timeout.")
        fix = "Wait, or give the endpoint more pools."
        return Failure(Code.GPU_UNAVAILABLE, f"{message} RunPod seems to have no free GPU of its pools.", fix)
