"""RunPod's REST API v2, and the little that only its GraphQL API can do."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx2
import tenacity

from vllm_worker.config.values import unquote
from vllm_worker.endpoint.settings import Json
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.logs import keep_secret

T = TypeVar("T")

_TRIES = 5
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60
_LOOKS_AFTER_A_LOST_REPLY = 4
_QUIET_LOG_S = 5  # as long as runpodctl waits for the first byte
_LONGEST_LOG_S = 10  # a log's stream never ends
_LOG_LINES = 5000
_BRIEF_TIMEOUT_S = 5
# saveEndpoint resets what it is not given, so all of this is read and sent back.
_SAVED_FIELDS = """id name type templateId gpuIds gpuCount workersMin workersMax idleTimeout scalerType scalerValue
    executionTimeoutMs flashBootType locations minCudaVersion allowedCudaVersions compliance modelReferences
    networkVolumeIds { networkVolumeId }"""
_ACCOUNT_LIMITS = {
    r"balance|\bfunds\b|HTTP 402": "Add credit to the account, in the console under Billing.",
    r"\bpaused\b|_PAUSED": "Raise its workers: vllm-worker deploy --name NAME --max-workers N",
    r"flash ?boot": "The account's plan may allow FlashBoot on only a few endpoints. Turn it off on another, or "
    "here with --flashboot off.",
    r"quota|concurrency|workers?\b.*\blimit|limit\b.*\bworkers?": "This is the account's quota of workers, which all "
    "its endpoints share. Lower --max-workers here or on another endpoint. The quota starts at 5, and grows with the "
    "account's balance.",
}


class _UnansweredError(Exception):
    """The request may or may not have had its effect."""


class _TooManyRequestsError(_UnansweredError):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__("HTTP 429")
        asked_s = response.headers.get("Retry-After", "")
        self.pause_s = min(_LONGEST_PAUSE_S, int(asked_s)) if asked_s.isdecimal() else None


def patiently(retry: tenacity.retry_base, tries: int = _TRIES) -> tenacity.Retrying:
    """In the end it returns the last result, or raises the last error."""
    return tenacity.Retrying(
        retry=retry,
        stop=tenacity.stop_after_attempt(tries),
        wait=_pause_s,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


def _pause_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if isinstance(error, _TooManyRequestsError) and error.pause_s is not None:
        return error.pause_s
    return tenacity.wait_exponential(_FIRST_PAUSE_S)(state)


class RefusalError(Failure):
    """RunPod's own, which says nothing of an endpoint's release."""


def has_key() -> bool:
    return bool(unquote(os.environ.get("RUNPOD_API_KEY", "")))


def id_in(typed: str) -> str | None:
    """Finds it in a URL of the endpoint, or of its page in the console."""
    found = re.search(r"(?:/v2/|/endpoint/)([\w-]+)(?:[/?#]|$)", typed) or re.search(r"([\w-]+)\.api\.", typed)
    return found[1] if found else None


class RunPodApi:
    def __init__(self, key: str | None = None, *, is_patient: bool = True) -> None:
        """One that is not patient asks once, and briefly."""
        self.key = unquote(key or os.environ.get("RUNPOD_API_KEY", ""))
        if not re.fullmatch(r"[!-~]+", self.key):
            fix = "Set it to a key from the console's Settings, API Keys."
            raise Failure(Code.INVALID_CONFIG, "RUNPOD_API_KEY is not set, or is not a key.", fix)
        keep_secret(self.key)
        self._base = unquote(os.environ.get("RUNPOD_API_BASE_URL", "")).rstrip("/") or "https://api.runpod.io"
        self._tries = _TRIES if is_patient else 1
        self._http = httpx2.Client(
            base_url=f"{self._base}/v2",
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=60 if is_patient else _BRIEF_TIMEOUT_S,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def gpus(self, min_cuda: str) -> list[Json]:
        query = {"include": "AVAILABILITY", "product": "SERVERLESS", "minCudaVersion": min_cuda}
        return list(self._list("/catalog/gpus", "gpus", query))

    def volume(self, volume_id: str) -> Json:
        """Finds a network volume, or else a global one, which has no data centre and no size."""
        path = quote(volume_id, safe="")
        try:
            return self._ask("GET", f"/network-volumes/{path}")
        except RefusalError as no_network_volume:
            with contextlib.suppress(RefusalError):
                return self._ask("GET", f"/global-volumes/{path}")
            raise no_network_volume

    def registries(self) -> list[Json]:
        return list(self._list("/registries", "registries"))

    def workers(self, endpoint: str) -> list[Json]:
        return list(self._list(f"/serverless/{endpoint}/workers", "workers"))

    def releases(self, endpoint: str, most: int) -> list[Json]:
        """The newest comes first."""
        return list(itertools.islice(self._list(f"/serverless/{endpoint}/releases", "releases"), most))

    def latest_build(self, endpoint: str) -> Json | None:
        return next(self._list(f"/serverless/{endpoint}/builds", "builds"), None)

    def metrics(self, endpoint: str, series: str) -> list[Json]:
        """Those of the last 24 hours, which is RunPod's default."""
        return list(self._list(f"/serverless/{endpoint}/metrics/{series}", "records", {"interval": "1h"}))

    def make_secret(self, name: str, value: str) -> None:
        """One of that name may be there already."""
        try:
            self._ask("POST", "/account/secrets", json={"name": name, "value": value})
        except RefusalError as refused:
            if refused.http_status != httpx2.codes.CONFLICT:
                fix = "Make a secret in RunPod's console, and pass --env HF_TOKEN='{{ RUNPOD_SECRET_its_name }}'."
                raise replace(refused, fix=fix) from None

    def daily_bill(self, endpoint: str, days: int) -> list[Json]:
        query = {"serverlessId": endpoint, "bucketSize": "day", "lastN": days}
        return list(self._list("/billing/serverless", "records", query))

    def endpoint_named(self, typed: str) -> Json | None:
        """Takes a name, an id or a URL."""
        name = unquote(typed)
        endpoints = list(self._list("/serverless", "endpoints"))
        found = [each for each in endpoints if each["id"] in (name, id_in(name))]
        if not found:  # the console marks FlashBoot in the name
            found = [each for each in endpoints if each["name"].removesuffix(" -fb").lower() == name.lower()]
        found = [each for each in found if each["name"].removesuffix(" -fb") == name] or found
        if found[1:]:
            ids = ", ".join(endpoint["id"] for endpoint in found)
            raise invalid_request(f"Several endpoints are named {name}: {ids}.", "Rename one, or pass its id.")
        return found[0] if found else None

    def cached_models(self, endpoint: str) -> list[str] | None:
        """Returns None if GraphQL does not say: RunPod is retiring it, and a key may be for the REST API alone."""
        try:
            return list(self._saved(endpoint, "id modelReferences").get("modelReferences") or ())
        except Failure:
            return None

    def set_cached_models(self, endpoint: str, urls: list[str]) -> None:
        saved = {name: value for name, value in self._saved(endpoint, _SAVED_FIELDS).items() if value is not None}
        mutation = "mutation Save($input: EndpointInput!) { saveEndpoint(input: $input) { id } }"
        self._graphql(mutation, {"input": saved | {"modelReferences": urls}})

    def _saved(self, endpoint: str, fields: str) -> Json:
        endpoints: list[Json] = self._graphql(f"query {{ myself {{ endpoints {{ {fields} }} }} }}", {})["myself"][
            "endpoints"
        ]
        for each in endpoints:
            if each["id"] == endpoint:
                return each
        raise _unavailable("its GraphQL API does not list the endpoint")

    def _graphql(self, query: str, variables: Json) -> Json:
        fix = "Use a key that may write through GraphQL, or attach the cached model in RunPod's console."
        try:
            reply = self._ask("POST", f"{self._base}/graphql", json={"query": query, "variables": variables})
        except RefusalError as refused:
            message = f"The cached model could not be changed, which only GraphQL can do. {refused.message}"
            raise replace(refused, message=message, fix=fix) from None
        if reply.get("errors") or not reply.get("data"):
            reasons = " ".join(str(error.get("message")) for error in reply.get("errors") or ())
            raise RefusalError(Code.INVALID_REQUEST, f"RunPod's GraphQL API answered: {reasons[:600]}", fix)
        return dict(reply["data"])

    def update(self, endpoint: str, changes: Json) -> Json:
        return self._ask("PATCH", f"/serverless/{endpoint}", json=changes)

    def create(self, endpoint: Json) -> Json:
        """The API has no idempotency key, so a request with no answer is repeated only if it made nothing."""
        look = patiently(tenacity.retry_if_result(lambda found: found is None), _LOOKS_AFTER_A_LOST_REPLY)

        def create_once() -> Json:
            try:
                return self._send("POST", "/serverless", json=endpoint)
            except _TooManyRequestsError:
                raise
            except _UnansweredError:
                created = look(self.endpoint_named, endpoint["name"])
                if created is None:
                    raise
                return created

        return self._repeated(create_once)

    def log(self, endpoint: str, worker: str) -> str:
        """Returns the host's lines and the container's. A worker that has just gone has none."""
        return self._repeated(partial(self._read_log, f"/serverless/{endpoint}/workers/{worker}/logs"))

    def _read_log(self, path: str) -> str:
        timeout = httpx2.Timeout(60, read=_QUIET_LOG_S)
        try:
            with self._http.stream("GET", path, params={"tail": _LOG_LINES}, timeout=timeout) as response:
                if response.status_code == httpx2.codes.NOT_FOUND:
                    return ""
                if not response.is_success:
                    response.read()
                    _body(response)
                return "\n".join(_log_lines(response))
        except httpx2.ReadTimeout:  # an empty log sends not even headers
            return ""
        except httpx2.TransportError as error:
            raise _UnansweredError(type(error).__name__) from None

    def _list(self, path: str, key: str, query: Json | None = None) -> Iterator[Json]:
        query = query or {}
        while True:
            page = self._ask("GET", path, params=query)
            yield from page[key]
            cursor = (page.get("pagination") or page).get("nextCursor")
            if not cursor or cursor == query.get("cursor"):
                return
            query = query | {"cursor": cursor}

    def _ask(self, method: str, path: str, **request: Any) -> Json:
        """Retries, so it is only for requests that are safe to repeat."""
        return self._repeated(partial(self._send, method, path, **request))

    def _repeated(self, attempt: Callable[[], T]) -> T:
        try:
            return patiently(tenacity.retry_if_exception_type(_UnansweredError), self._tries)(attempt)
        except _UnansweredError as error:
            raise _unavailable(str(error)) from None

    def _send(self, method: str, path: str, **request: Any) -> Json:
        try:
            return _body(self._http.request(method, path, **request))
        except httpx2.TransportError as error:
            raise _UnansweredError(type(error).__name__) from None


def _body(response: httpx2.Response) -> Json:
    if response.status_code == httpx2.codes.TOO_MANY_REQUESTS:
        raise _TooManyRequestsError(response)
    if response.is_client_error:
        raise refusal(response)
    with contextlib.suppress(ValueError):
        body = response.json()
        if response.is_success and isinstance(body, dict):
            return body
    raise _UnansweredError(f"HTTP {response.status_code}")


def _log_lines(response: httpx2.Response) -> Iterator[str]:
    until_s = time.monotonic() + _LONGEST_LOG_S
    with contextlib.suppress(httpx2.TransportError):
        for event in httpx2.EventSource(response):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                yield json.loads(event.data)["line"]
            if time.monotonic() > until_s:
                return


def refusal(response: httpx2.Response) -> RefusalError:
    """Quotes it. The job API has no one form for its errors, so there the whole body is the reason."""
    try:
        problem = response.json()
        reason = " ".join(map(str, [problem.get("detail") or problem["title"], *problem.get("errors", ())]))
    except (ValueError, LookupError, AttributeError, TypeError):
        reason = " ".join(response.text.split()) or response.reason_phrase
    status = response.status_code
    if status in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
        message = f"RunPod refused RUNPOD_API_KEY (HTTP {status}): {reason[:600]}"
        fix = "Use a key that may read, write and call this endpoint."
        return RefusalError(Code.INVALID_CONFIG, message, fix, {"http_status": status}, http_status=status)
    answer = f"HTTP {status}: {reason[:600]}"
    fixes = (fix for pattern, fix in _ACCOUNT_LIMITS.items() if re.search(pattern, answer, re.IGNORECASE))
    fix = next(fixes, "Correct what it names, and run the command again.")
    message = f"RunPod answered {response.request.url.path} with {answer}"
    return RefusalError(Code.INVALID_REQUEST, message, fix, {"http_status": status}, http_status=status)


def _unavailable(reason: str) -> Failure:
    return Failure(
        Code.INTERNAL_ERROR, f"RunPod's API does not answer: {reason}.", "Run the command again; that is safe."
    )
