"""RunPod's REST API v2."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import quote

import httpx2

from vllm_worker.config.values import unquote
from vllm_worker.failures import Code, Failure, invalid_request, quoted
from vllm_worker.logs import keep_secret

Json = dict[str, Any]

_PAUSES_S = (0.5, 1, 2, 4, 8)
_LONGEST_PAUSE_S = 60
_LOOKS_AFTER_A_LOST_REPLY_S = (1, 2, 4)
_QUIET_LOG_S = 2
_LONGEST_LOG_S = 10  # a log's stream never ends
_LOG_LINES = 5000
_LIMITS_OF_AN_ACCOUNT = {
    r"flash ?boot": "The account's plan may allow FlashBoot on only a few endpoints. Turn it off on another, or "
    "here with --flashboot off.",
    r"quota|concurrency|workers?\b.*\blimit|limit\b.*\bworkers?": "This is the account's quota of workers, which all "
    "its endpoints share. Lower --max-workers here or on another endpoint. The quota starts at 5, and grows with the "
    "account's balance.",
}


class _UnansweredError(Exception):
    """The request may or may not have had its effect."""


def endpoint_id(typed: str) -> str:
    """Takes the id, or a URL of the endpoint or of its page in the console."""
    text = unquote(typed)
    found = re.search(r"(?:/v2/|/endpoint/|^)([\w-]+)(?:[/?#]|$)", text) or re.search(r"//([\w-]+)\.api\.", text)
    if not found:
        raise invalid_request(f"{quoted(text)} is not an endpoint's id.", "Copy the id from the endpoint's page.")
    return found[1]


class RunPodApi:
    def __init__(self) -> None:
        self.key = unquote(os.environ.get("RUNPOD_API_KEY", ""))
        if not re.fullmatch(r"[!-~]+", self.key):
            fix = "Set it to a key from the console's Settings, API Keys."
            raise Failure(Code.INVALID_CONFIG, "RUNPOD_API_KEY is not set, or is not a key.", fix)
        keep_secret(self.key)
        base = unquote(os.environ.get("RUNPOD_API_BASE_URL", "")).rstrip("/") or "https://api.runpod.io"
        self._http = httpx2.Client(base_url=f"{base}/v2", headers={"Authorization": f"Bearer {self.key}"}, timeout=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def gpus(self) -> list[Json]:
        return list(self._list("/catalog/gpus", "gpus"))

    def volume(self, volume_id: str) -> Json:
        return self._ask("GET", f"/network-volumes/{quote(volume_id, safe='')}")

    def registries(self) -> list[Json]:
        return list(self._list("/registries", "registries"))

    def workers(self, endpoint: str) -> list[Json]:
        return list(self._list(f"/serverless/{endpoint}/workers", "workers"))

    def endpoint_named(self, name: str) -> Json | None:
        names = (name, f"{name} -fb")  # the console marks FlashBoot so
        found = [each for each in self._list("/serverless", "endpoints") if each["name"] in names or each["id"] == name]
        if found[1:]:
            ids = ", ".join(endpoint["id"] for endpoint in found)
            raise invalid_request(f"Several endpoints are named {name}: {ids}.", "Rename one, or pass another --name.")
        return found[0] if found else None

    def update(self, endpoint: str, changes: Json) -> Json:
        return self._ask("PATCH", f"/serverless/{endpoint}", json=changes)

    def create(self, endpoint: Json) -> Json:
        """The API has no idempotency key, so a request with no answer is repeated only if it made nothing."""
        for _ in range(3):
            with contextlib.suppress(_UnansweredError):
                return self._send("POST", "/serverless", json=endpoint)
            for pause_s in _LOOKS_AFTER_A_LOST_REPLY_S:
                time.sleep(pause_s)
                created = self.endpoint_named(endpoint["name"])
                if created:
                    return created
        raise _unavailable("no endpoint was made")

    def log(self, endpoint: str, worker: str) -> str:
        """Returns the host's lines and the container's. A worker that has just gone has none."""
        path = f"/serverless/{endpoint}/workers/{worker}/logs"
        query = {"tail": _LOG_LINES}
        for pause_s in _PAUSES_S:
            with contextlib.suppress(httpx2.TransportError):
                timeout = httpx2.Timeout(60, read=_QUIET_LOG_S)
                try:
                    with self._http.stream("GET", path, params=query, timeout=timeout) as response:
                        if response.status_code == httpx2.codes.NOT_FOUND:
                            return ""
                        if response.is_success:
                            return "\n".join(_log_lines(response))
                        if response.status_code != httpx2.codes.TOO_MANY_REQUESTS and response.is_client_error:
                            response.read()
                            raise _refusal(response)
                except httpx2.ReadTimeout:  # an empty log sends not even headers
                    return ""
            time.sleep(pause_s)
        raise _unavailable("the logs could not be read")

    def _list(self, path: str, key: str) -> Iterator[Json]:
        query: Json = {}
        while True:
            page = self._ask("GET", path, params=query)
            yield from page[key]
            cursor = (page.get("pagination") or page).get("nextCursor")
            if not cursor or cursor == query.get("cursor"):
                return
            query = {"cursor": cursor}

    def _ask(self, method: str, path: str, **request: Any) -> Json:
        """Retries, so it is only for requests that are safe to repeat."""
        for pause_s in _PAUSES_S:
            try:
                return self._send(method, path, **request)
            except _UnansweredError as error:
                reason = str(error)
                time.sleep(pause_s)
        raise _unavailable(reason)

    def _send(self, method: str, path: str, **request: Any) -> Json:
        for pause_s in _PAUSES_S:
            try:
                response = self._http.request(method, path, **request)
            except httpx2.TransportError as error:
                raise _UnansweredError(type(error).__name__) from None
            if response.status_code != httpx2.codes.TOO_MANY_REQUESTS:
                return _body(response)
            asked_s = response.headers.get("Retry-After", "")
            time.sleep(min(_LONGEST_PAUSE_S, int(asked_s)) if asked_s.isdecimal() else pause_s)
        raise _unavailable("HTTP 429")


def _body(response: httpx2.Response) -> Json:
    if response.is_client_error:
        raise _refusal(response)
    with contextlib.suppress(ValueError):
        body = response.json()
        if response.is_success and isinstance(body, dict):
            return body
    raise _UnansweredError(f"HTTP {response.status_code}")


def _log_lines(response: httpx2.Response) -> Iterator[str]:
    until_s = time.monotonic() + _LONGEST_LOG_S
    with contextlib.suppress(httpx2.TransportError):
        for line in response.iter_lines():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                yield json.loads(line.removeprefix("data:"))["line"]
            if time.monotonic() > until_s:
                return


def _refusal(response: httpx2.Response) -> Failure:
    if response.status_code in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
        message = f"RunPod refused RUNPOD_API_KEY (HTTP {response.status_code})."
        return Failure(Code.INVALID_CONFIG, message, "Use a key that may read and write serverless endpoints.")
    try:
        problem = response.json()
        detail = " ".join(map(str, [problem.get("detail") or problem["title"], *problem.get("errors", ())]))
    except (ValueError, LookupError, AttributeError, TypeError):
        detail = response.reason_phrase
    message = f"RunPod answered {response.request.url.path} with HTTP {response.status_code}: {detail[:600]}"
    fixes = (fix for pattern, fix in _LIMITS_OF_AN_ACCOUNT.items() if re.search(pattern, detail, re.IGNORECASE))
    return invalid_request(message, next(fixes, "Correct what it names, and run the command again."))


def _unavailable(reason: str) -> Failure:
    return Failure(
        Code.INTERNAL_ERROR, f"RunPod's API does not answer: {reason}.", "Run the command again; that is safe."
    )
