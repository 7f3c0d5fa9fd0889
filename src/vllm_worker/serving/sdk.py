"""The RunPod SDK, and all that reaches into it. tests/serving/test_sdk.py holds our requests to the SDK's own.

The SDK keeps the entry point, the heartbeat, the headers and the API's URLs. Its dispatcher is replaced: it polls
every 100 ms, sleeps 1 s when full, hides failed uploads from the handler, and loses a batch to one odd job.
"""

import asyncio
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import aiohttp
import cpuinfo

from vllm_worker import lifetime
from vllm_worker.clock import Clock
from vllm_worker.failures import Failure
from vllm_worker.jobs.limits import check_parts, with_whole_characters
from vllm_worker.logs import log
from vllm_worker.tasks import Tasks

# Its fitness checks would allocate on every GPU beside vLLM and call a public address; the preflight checks the host.
os.environ.setdefault("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "true")
os.environ.setdefault("RUNPOD_SKIP_GPU_CHECK", "true")
os.environ.setdefault("RUNPOD_LOG_LEVEL", "WARN")

with mock.patch.object(cpuinfo, "get_cpu_info", dict):  # it probes the CPU for a second, for a debugger's banner
    import runpod
    from runpod import http_client
    from runpod.serverless.modules import rp_http, rp_job, rp_logger, rp_ping, rp_scale, worker_state

_POST_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}
_HEARTBEAT_CHECK_S = 1
_POST_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)
_LONGEST_REQUEST_S = 90
_NEXT_JOB = re.compile(r"\s*[\[,]?+\s*(?=[^\s\]])")
_MAX_JSON_DEPTH = 10_000  # one deep job must not lose those that follow it
_LEVELS = {"DEBUG": logging.DEBUG, "TRACE": logging.DEBUG, "WARN": logging.WARNING, "ERROR": logging.ERROR}


def start(dispatch: Callable[[], NoReturn]) -> None:
    """The SDK starts its heartbeat process, and then calls `dispatch` in place of its own loop."""
    multiprocessing.set_start_method("fork", force=True)  # no longer the default in Python 3.14
    lifetime.tie_forks_to_parent()  # a heartbeat that outlived the worker would keep its jobs from being sent again
    sys.setrecursionlimit(_MAX_JSON_DEPTH + 1000)
    sys.argv[1:] = []
    os.environ.pop("RUNPOD_REALTIME_PORT", None)
    rp_logger.RunPodLogger.log = _log
    rp_scale.JobScaler = lambda config: SimpleNamespace(start=config["handler"])
    runpod.serverless.print = logging.getLogger("runpod").info  # its banner
    runpod.serverless.start({"handler": dispatch})


def _log(logger: Any, message: object, message_level: str = "INFO", job_id: str | None = None) -> None:
    """The SDK would print, which blocks when nobody reads, and is not redacted."""
    if logger.level != "NOTSET":
        ours = logging.getLogger("runpod")
        ours.setLevel(_LEVELS.get(logger.level, logging.INFO))
        ours.log(_LEVELS.get(message_level, logging.INFO), "%s", str(message)[:4000])


def parse_jobs(content: bytes, max_request_bytes: int = 0) -> list[Any]:
    """What is wrong with one job's input must fail that job, and not lose its batch. Its input is then the Failure."""
    text = with_whole_characters(content).decode(errors="surrogateescape")
    jobs = []
    gc.disable()  # it would take nine tenths of the time for a job with millions of parts
    try:
        start = _NEXT_JOB.match(text)
        while start:
            job, end = _job_at(text, start.end(), max_request_bytes)
            jobs.append(job)
            start = _NEXT_JOB.match(text, end)
    except (ValueError, RecursionError):
        if not jobs:
            raise
        log.error("RunPod's reply breaks off after %d jobs.", len(jobs))
    finally:
        gc.enable()
    return jobs


def _job_at(text: str, start: int, max_request_bytes: int) -> tuple[Any, int]:
    try:
        job, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except ValueError:  # this way is six times as slow on token ids
        job, end = json.JSONDecoder(parse_int=_bounded_int, strict=False).raw_decode(text, start)
    try:
        check_parts(
            text.count("{", start, end) + text.count("[", start, end), text.count(",", start, end), max_request_bytes
        )
    except Failure as failure:
        if isinstance(job, dict):
            job["input"] = failure.with_traceback(None)
    return job, end


def _bounded_int(digits: str) -> int:
    return int(digits[:30])  # too large for any field either way, and Python refuses thousands of digits


class JobApi:
    """Raises aiohttp.ClientError and TimeoutError. An answer that is no success is a ClientResponseError."""

    def __init__(self, clock: Clock, tasks: Tasks, max_request_bytes: int = 0) -> None:
        self._clock = clock
        self._tasks = tasks
        self._max_request_bytes = max_request_bytes
        self._latest_session = _new_session()
        self._wakings = clock.wakings
        self._in_heartbeat = worker_state.JobsProgress()

    @property
    def _session(self) -> aiohttp.ClientSession:
        """No connection from before a pause is used again. What is under way on one may finish."""
        if self._wakings != self._clock.wakings:
            self._wakings = self._clock.wakings
            self._tasks.spawn(_close_later(self._latest_session))
            self._latest_session = _new_session()
        return self._latest_session

    async def take(self, count: int, on_reply: Callable[[], None]) -> list[Any]:
        """`on_reply` is called once the reply has begun."""
        async with self._session.get(rp_job._job_get_url(count)) as response:
            on_reply()
            if response.status != 400:  # with FlashBoot, that means no job
                response.raise_for_status()
            content = await response.read()
            has_jobs = response.status == 200 and content and response.content_type == "application/json"
        return parse_jobs(content, self._max_request_bytes) if has_jobs else []

    async def keep_heartbeat(self) -> None:
        """Should the SDK's heartbeat process die, RunPod would give this worker's jobs to others as well."""
        heartbeat = rp_ping.Heartbeat()
        processes = multiprocessing.active_children()
        if not processes and not heartbeat._process_started:
            return
        while processes and all(process.is_alive() for process in processes):
            await asyncio.sleep(_HEARTBEAT_CHECK_S)
        log.error("The SDK's heartbeat process has died. The worker sends the heartbeat itself from now on.")
        while True:
            held = {"job_id": self._in_heartbeat.get_job_list() or "", "runpod_version": runpod.__version__}
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.get(heartbeat.PING_URL, params=held, timeout=_POST_TIMEOUT) as response:
                    await response.read()
            await asyncio.sleep(max(_HEARTBEAT_CHECK_S, heartbeat.PING_INTERVAL))

    async def stopped_ids(self) -> list[str]:
        return await rp_job.get_stop_signals(self._session)  # type: ignore[no-any-return]

    async def post_chunk(self, job_id: str, body: bytes) -> None:
        if os.environ.get("RUNPOD_WEBHOOK_POST_STREAM"):  # RunPod's test harness has none, and reads only the result
            await self._post(rp_http.JOB_STREAM_URL, job_id, "false", body)

    async def post_result(self, job_id: str, body: bytes) -> None:
        await self._post(rp_http.JOB_DONE_URL, job_id, "true", body)

    def hold(self, job_id: str) -> None:
        self._in_heartbeat.add(job_id)

    def release(self, job_id: str) -> None:
        self._in_heartbeat.remove(job_id)

    async def close(self) -> None:
        await self._latest_session.close()

    async def _post(self, url_template: str, job_id: str, is_stream: str, body: bytes) -> None:
        url = f"{url_template.replace('$ID', job_id)}&isStream={is_stream}"
        headers = _POST_HEADERS | {"X-Request-ID": job_id}
        async with self._session.post(url, data=body, headers=headers, timeout=_POST_TIMEOUT) as response:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # the status says whether it was stored
                await response.read()
            response.raise_for_status()


def _new_session() -> aiohttp.ClientSession:
    """It is the SDK's own, but for its sockets."""
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket)
    return aiohttp.ClientSession(connector=connector, headers=http_client.get_auth_header())


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """The kernel finds out within seconds that a silent connection is dead, where a poll would wait for 90."""
    family, kind, protocol, _, _ = address
    probing = socket.socket(family, kind, protocol)
    with contextlib.suppress(OSError):  # a sandbox may lack an option
        probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 3), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 4)):
            probing.setsockopt(socket.IPPROTO_TCP, option, value)
    return probing


async def _close_later(session: aiohttp.ClientSession) -> None:
    try:
        await asyncio.sleep(_LONGEST_REQUEST_S)
    finally:
        await session.close()
