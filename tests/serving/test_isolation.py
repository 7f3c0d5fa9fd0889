"""One odd job, one slow reader or one dead helper costs nobody else anything."""

import asyncio
import json
import subprocess
import sys

import aiohttp
import pytest

from vllm_worker.config.settings import Settings
from vllm_worker.failures import Failure
from vllm_worker.jobs.limits import check_limits
from vllm_worker.serving import delivery
from vllm_worker.serving.delivery import End, finish
from vllm_worker.serving.sdk import parse_jobs
from vllm_worker.serving.uploads import UploadError, upload
from vllm_worker.tasks import Tasks


def refusal(status):
    return aiohttp.ClientResponseError(None, (), status=status)


@pytest.mark.parametrize("odd", [b"9" * 5000, b'"\xff\xfe"'])
def test_an_odd_job_fails_and_its_batch_is_kept(odd):
    bad, good = parse_jobs(b'[{"id": "a", "input": {"x": %s}}, {"id": "b", "input": {"x": 1}}]' % odd)
    assert good == {"id": "b", "input": {"x": 1}}
    with pytest.raises(Failure, match="invalid_request"):
        check_limits(bad["input"], Settings(), input_is_batch=True)


def test_a_job_with_too_many_parts_is_dropped_at_once_and_its_batch_is_kept():
    bad, good = parse_jobs(b'[{"id": "a", "input": {"x": [%s[]]}}, {"id": "b", "input": 1}]' % (b"[]," * 1_200_000))
    assert ("too many parts" in bad["input"].message, good) == (True, {"id": "b", "input": 1})


@pytest.mark.parametrize(
    ("reply", "ids"),
    [(b"[]", ""), (b' {"id": "a"}\n', "a"), (b'[ {"id": "a"} ,\n{"id": "b"} ]', "ab"), (b'[{"id": "a"}, {"i', "a")],
)
def test_every_whole_job_of_a_reply_is_read(reply, ids):
    assert [job["id"] for job in parse_jobs(reply)] == list(ids)


@pytest.mark.parametrize(("status", "posts"), [(429, 3), (503, 3), (502, 3), (504, 1), (524, 1)])
async def test_a_chunk_that_may_have_been_stored_is_never_sent_again(status, posts):
    sent = []

    async def post():
        sent.append(1)
        raise refusal(status)

    with pytest.raises(UploadError):
        await upload(post, (0, 0), may_repeat=False)
    assert len(sent) == posts


@pytest.mark.parametrize(("size", "code"), [(716, "internal_error"), (5_000_000, "result_too_large")])
async def test_only_a_large_result_is_too_large(size, code):
    ends = []

    async def post(job_id, body):
        if body.startswith(b'{"output"'):
            raise refusal(400)
        ends.append(json.loads(json.loads(body)["error"])["code"])

    await finish("job", End(b'{"output": "%s"}' % (b"x" * size)), post)
    assert ends == [code]


@pytest.mark.parametrize("error", [aiohttp.ServerDisconnectedError(), TimeoutError(), refusal(504)])
async def test_a_result_is_sent_again_when_nobody_knows_whether_it_arrived(error, monkeypatch):
    monkeypatch.setattr(delivery, "RESULT_PAUSES_S", (0, 0))
    posts = []

    async def post(job_id, body):
        posts.append(body)
        if len(posts) == 1:
            raise error

    await finish("job", End(b"{}"), post)
    assert posts == [b"{}"] * 2


def logging_script(*lines):
    return [sys.executable, "-c", "\n".join(["import logging; from vllm_worker import logs; logs.configure()", *lines])]


def test_a_log_that_nobody_reads_holds_nothing_up():
    command = logging_script("for _ in range(30_000): logs.log.info('x' * 100)", "print('done', flush=True)")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"done\n"
        assert process.wait(60) == 0


def test_every_logger_is_redacted():
    line = "logging.getLogger('aiohttp.server').error('Bearer abc, a-long-key', exc_info=ValueError('PRIVATE'))"
    done = subprocess.run(logging_script(line), env={"API_KEY": "a-long-key"}, capture_output=True, text=True)
    assert done.stderr.endswith("ERROR aiohttp.server: Bearer *** *** (ValueError)\n")


async def test_a_chunk_that_only_repeats_the_result_does_not_hold_it_up_and_is_not_given_up(monkeypatch):
    monkeypatch.setattr(delivery, "_BRIEF_WAIT_S", 0.01)
    may_end, stored = asyncio.Event(), asyncio.Event()

    async def hang(job_id, body):
        await may_end.wait()
        stored.set()

    await asyncio.wait_for(delivery._try_chunk("a", b"{}", hang, Tasks()), 10)
    may_end.set()
    await asyncio.wait_for(stored.wait(), 10)
