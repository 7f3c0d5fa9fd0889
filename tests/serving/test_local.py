"""The local endpoint by itself. tests/real has it with a worker behind it."""

import json

import httpx2
import pytest

from tests.support.endpoint import in_thread
from vllm_worker.local.endpoint import local_endpoint


@pytest.fixture
def http():
    with in_thread(local_endpoint()) as endpoint, httpx2.Client(base_url=endpoint.url) as client:
        yield client


@pytest.mark.parametrize(
    "content", ["", "[]", '{"prompt": "Hi"}', f'{{"input": {"[" * 300}{"]" * 300}}}'], ids=range(4)
)
def test_a_body_that_is_no_job_is_refused(http, content):
    assert http.post("/run", content=content).json()["error"]["code"] == "invalid_request"
    assert http.get("/health").json()["jobs"]["inQueue"] == 0


def test_jobs_that_were_cancelled_or_purged_never_reach_the_worker(http):
    purged = http.post("/run", json={"input": 1}).json()["id"]
    assert http.post("/purge-queue").json()["removed"] == 1
    cancelled, kept = (http.post("/run", json={"input": number}).json()["id"] for number in (2, 3))
    http.post(f"/cancel/{cancelled}")
    assert http.get("/worker/job-take-batch/w?batch_size=9").json() == [{"id": kept, "input": 3}]
    assert [http.get(f"/status/{job_id}").json()["status"] for job_id in (purged, cancelled)] == ["CANCELLED"] * 2
    assert http.post(f"/retry/{kept}").status_code == 400


def test_a_heartbeat_may_name_300_jobs(http):
    assert http.get("/worker/ping/w", params={"job_id": ",".join(["j" * 36] * 300)}).status_code == 200


def test_a_chunk_over_runpods_limit_is_refused(http):
    assert http.post("/worker/job-stream/w/job", content=json.dumps({"output": "x" * 10**6})).status_code == 400
