"""The side that the SDK in the worker talks to."""

import time

import orjson
from aiohttp import web

from vllm_worker.serving.local.board import Board, Job
from vllm_worker.serving.responses import json_response

_LONG_POLL_S = 30
_MAX_CHUNK_BYTES = 1_000_000
_MAX_RESULT_BYTES = 20_000_000


def worker_environment(base_url: str) -> dict[str, str]:
    """What RunPod injects into a worker."""
    return {
        "RUNPOD_POD_ID": "local-worker",
        "RUNPOD_ENDPOINT_ID": "local",
        "RUNPOD_AI_API_KEY": "local-worker-key",
        "RUNPOD_WEBHOOK_GET_JOB": f"{base_url}/worker/job-take/$ID?gpu=local",
        "RUNPOD_WEBHOOK_POST_STREAM": f"{base_url}/worker/job-stream/$RUNPOD_POD_ID/$ID?gpu=local",
        "RUNPOD_WEBHOOK_POST_OUTPUT": f"{base_url}/worker/job-done/$RUNPOD_POD_ID/$ID?gpu=local",
        "RUNPOD_WEBHOOK_PING": f"{base_url}/worker/ping/$RUNPOD_POD_ID?gpu=local",
        "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
        "RUNPOD_SKIP_GPU_CHECK": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


class WorkerApi:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/worker/job-take/{worker}", self._take),
            web.get("/worker/job-take-batch/{worker}", self._take),
            web.get("/worker/job-stop/{worker}", self._stop),
            web.get("/worker/ping/{worker}", self._ping),
            web.post("/worker/job-stream/{worker}/{job}", self._stream),
            web.post("/worker/job-done/{worker}/{job}", self._done),
        ]

    async def _take(self, request: web.Request) -> web.Response:
        board, batch_size = self._board, request.query.get("batch_size")
        board.worker_seen = True
        await board.queued.until(lambda: board.queue, _LONG_POLL_S)
        jobs = [{"id": job.id, "input": job.input} for job in board.take(int(batch_size or 1))]
        return json_response(jobs if batch_size else jobs[0]) if jobs else web.Response(status=204)

    async def _stop(self, request: web.Request) -> web.Response:
        board = self._board
        await board.stopped.until(lambda: board.to_stop, _LONG_POLL_S)
        job_ids, board.to_stop = board.to_stop, []
        return json_response({"jobsToStop": job_ids}) if job_ids else web.Response(status=204)

    async def _ping(self, request: web.Request) -> web.Response:
        for job_id in request.query.get("job_id", "").split(","):
            self._running(job_id)
        return json_response({})

    async def _stream(self, request: web.Request) -> web.Response:
        if len(content := await request.read()) > _MAX_CHUNK_BYTES:
            raise web.HTTPBadRequest
        if job := self._running(request.match_info["job"]):
            job.unread.append(orjson.loads(content)["output"])
            job.changed.notify()
        return json_response({})

    async def _done(self, request: web.Request) -> web.Response:
        if len(content := await request.read()) > _MAX_RESULT_BYTES:
            raise web.HTTPBadRequest
        body = orjson.loads(content)
        if job := self._running(request.match_info["job"]):
            outcome = {key: body[key] for key in ("output", "error") if key in body}
            self._board.end(job, "FAILED" if "error" in body else "COMPLETED", outcome)
        return json_response({})

    def _running(self, job_id: str) -> Job | None:
        job = self._board.jobs.get(job_id)
        if job is None or job.status != "IN_PROGRESS":
            return None
        job.seen_s = time.monotonic()
        return job
