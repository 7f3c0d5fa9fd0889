"""The RunPod SDK, and all that reaches into it. tests/serving/test_sdk.py fails when those parts change.

The SDK keeps the entry point, the heartbeat, the session and the calls that take jobs. Its dispatcher is replaced:
it polls every 100 ms, sleeps 1 s when full, and hides failed uploads from the handler.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import aiohttp
import cpuinfo

from vllm_worker import lifetime

# Its fitness checks would allocate on every GPU beside vLLM and call a public address; the preflight checks the host.
os.environ.setdefault("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "true")
os.environ.setdefault("RUNPOD_SKIP_GPU_CHECK", "true")
os.environ.setdefault("RUNPOD_LOG_LEVEL", "WARN")

with mock.patch.object(cpuinfo, "get_cpu_info", dict):  # it probes the CPU for a second, for a debugger's banner
    import runpod
    from runpod import http_client
    from runpod.serverless.modules import rp_http, rp_job, rp_scale, worker_state

_POST_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}
_POST_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)
_MAX_JSON_DEPTH = 10_000  # the SDK parses a whole batch at once, so one deep job must not lose the others


def start(dispatch: Callable[[], NoReturn]) -> None:
    """The SDK starts its heartbeat process, and then calls `dispatch` in place of its own loop."""
    multiprocessing.set_start_method("fork", force=True)  # no longer the default in Python 3.14
    lifetime.tie_forks_to_parent()  # a heartbeat that outlived the worker would keep its jobs from being sent again
    sys.setrecursionlimit(_MAX_JSON_DEPTH + 1000)
    sys.argv[1:] = []
    os.environ.pop("RUNPOD_REALTIME_PORT", None)
    rp_scale.JobScaler = lambda config: SimpleNamespace(start=config["handler"])
    runpod.serverless.start({"handler": dispatch})


class JobApi:
    """Raises aiohttp.ClientError and TimeoutError. An answer that is no success is a ClientResponseError."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession = http_client.AsyncClientSession()
        self._in_heartbeat = worker_state.JobsProgress()

    async def take(self, count: int) -> list[dict[str, Any]]:
        return await rp_job.get_job(self._session, count) or []

    async def stopped_ids(self) -> list[str]:
        return await rp_job.get_stop_signals(self._session)  # type: ignore[no-any-return]

    async def post_chunk(self, job_id: str, body: bytes) -> None:
        await self._post(rp_http.JOB_STREAM_URL, job_id, "false", body)

    async def post_result(self, job_id: str, body: bytes) -> None:
        await self._post(rp_http.JOB_DONE_URL, job_id, "true", body)

    def hold(self, job_id: str) -> None:
        self._in_heartbeat.add(job_id)

    def release(self, job_id: str) -> None:
        self._in_heartbeat.remove(job_id)

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, url_template: str, job_id: str, is_stream: str, body: bytes) -> None:
        url = f"{url_template.replace('$ID', job_id)}&isStream={is_stream}"
        headers = _POST_HEADERS | {"X-Request-ID": job_id}
        async with self._session.post(url, data=body, headers=headers, timeout=_POST_TIMEOUT) as response:
            await response.read()
            response.raise_for_status()
