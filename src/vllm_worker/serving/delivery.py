"""One job from RunPod's queue, from its input to the upload of its end."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import read_job
from vllm_worker.jobs.job import Aside, Job, Slot
from vllm_worker.jobs.output import MAX_CHUNK_BYTES, JobOutput, result_too_large
from vllm_worker.jobs.running import as_failure
from vllm_worker.jobs.sse import Event
from vllm_worker.logs import log
from vllm_worker.serving.metrics import Metrics
from vllm_worker.serving.uploads import CHUNK_PAUSES_S, RESULT_PAUSES_S, UploadError, upload
from vllm_worker.serving.worker import Worker
from vllm_worker.tasks import Tasks

Post = Callable[[str, bytes], Awaitable[None]]

_BRIEF_WAIT_S = 2


@dataclass(frozen=True)
class Place:
    """A job's place among those that the worker holds."""

    slot: Slot = contextlib.nullcontext
    aside: Aside = contextlib.nullcontext
    free: Callable[[], None] = lambda: None  # only uploads remain


@dataclass(frozen=True)
class End:
    body: bytes
    is_a_failure: bool = False
    shortened: Callable[[], bytes] | None = None  # for a stream, should RunPod refuse its copy


async def work_on(
    job_id: str,
    job_input: Any,
    worker: Worker,
    post_chunk: Post,
    place: Place | None = None,
    refusal: Failure | None = None,
) -> End:
    """Streams the job's chunks, and returns its end. With a refusal, the job is not run."""
    place = place or Place()
    try:
        if isinstance(job_input, Failure):
            raise job_input
        call = read_job(job_input, worker.front_end)
    except Exception as error:
        failure = refusal or worker.supervisor.failure or as_failure(error)  # a broken start is the more useful news
        worker.runner.record(job_id, failure.code, failure.loggable_reason)
        return _failed(failure)

    output = JobOutput(call, worker.settings)
    try:
        if refusal:
            worker.runner.record(job_id, refusal.code, refusal.loggable_reason)
            raise refusal
        with worker.memory.share() as memory:
            job = Job(
                id=job_id,
                call=call,
                send=partial(_send_chunks, job_id, output, post_chunk),
                paced=True,
                on_answered=place.free,
                aside=place.aside,
                slot=place.slot,
                memory=memory,
            )
            return await _result_of(job, output, worker, post_chunk)
    except Exception as error:
        failure = as_failure(error)
    if call.stream:  # the job's own error never reaches the readers of a stream
        await _try_chunk(job_id, output.error_chunk(failure), post_chunk, worker.tasks)
    return _failed(failure)


async def _result_of(job: Job, output: JobOutput, worker: Worker, post_chunk: Post) -> End:
    if job.call.route == routes.METRICS:
        return End(output.result(await Metrics(worker, lambda: worker.runner.in_flight).with_vllms()))
    reply = await worker.runner.answer(job)
    result = output.result(reply, job.worker_report())
    if job.call.stream:
        return End(result, shortened=partial(output.result_without_the_copy, job.worker_report()))
    chunk = output.reply_chunk(reply)
    if chunk:
        await _try_chunk(job.id, chunk, post_chunk, worker.tasks)
    return End(result)


async def _send_chunks(job_id: str, output: JobOutput, post_chunk: Post, events: list[Event]) -> None:
    for body in output.chunks(events):
        try:
            await upload(partial(post_chunk, job_id, body), CHUNK_PAUSES_S, may_repeat=False)
        except UploadError as error:
            message = f"A part of the stream could not be uploaded to RunPod ({error.reason}), so it ends here."
            raise Failure(Code.INTERNAL_ERROR, message, "Retry.") from None


async def _try_chunk(job_id: str, body: bytes, post_chunk: Post, tasks: Tasks) -> None:
    """Waits for it only briefly, as the job's end carries its content too. The upload goes on meanwhile."""

    async def send() -> None:
        with contextlib.suppress(UploadError):
            await upload(lambda: post_chunk(job_id, body), CHUNK_PAUSES_S, may_repeat=False)

    sending = tasks.spawn(send())
    await asyncio.wait([sending], timeout=_BRIEF_WAIT_S)


async def finish(job_id: str, end: End, post_result: Post) -> None:
    try:
        await upload(lambda: post_result(job_id, end.body), RESULT_PAUSES_S, may_repeat=True)
    except UploadError as error:
        log.error("job %r: its end could not be uploaded (%s).", job_id[:64], error.reason)
        if error.status in (400, 413) and not end.is_a_failure:
            await finish(job_id, _in_place_of(end, error), post_result)


def _in_place_of(refused: End, error: UploadError) -> End:
    if refused.shortened:
        return End(refused.shortened())
    message = f"RunPod refused the result of {len(refused.body):,} bytes ({error.reason})."
    is_large = error.status == 413 or len(refused.body) > MAX_CHUNK_BYTES  # the least of RunPod's limits
    return _failed(result_too_large(message) if is_large else Failure(Code.INTERNAL_ERROR, message, "Retry."))


def _failed(failure: Failure) -> End:
    body = orjson.dumps({"error": failure.to_json()})  # a string: RunPod drops an error that is an object
    return End(body, is_a_failure=True)
