"""What serving/sdk.py assumes of the RunPod SDK's insides. If this fails, read the SDK's changes before a new pin."""

import importlib.metadata
import inspect

import runpod
from runpod.serverless import worker
from runpod.serverless.modules import rp_http, rp_job, rp_ping, worker_state

from tests.support import ROOT


def source(thing):
    return "".join(inspect.getsource(thing).split())


def test_the_image_gets_the_version_that_was_read():
    assert importlib.metadata.version("runpod") == "1.12.0"
    assert "\nrunpod==1.12.0 ;" in (ROOT / "builder/requirements.txt").read_text()


def test_start_runs_the_heartbeat_and_then_the_job_scaler():
    assert "worker.main(config)" in source(runpod.serverless.start)
    steps = [
        source(worker.run_worker).index(step) for step in ("start_ping(", "rp_scale.JobScaler(config)", ".start()")
    ]
    assert steps == sorted(steps)


def test_the_calls_that_take_jobs():
    assert "session.get(_job_get_url(num_jobs))" in source(rp_job.get_job)
    assert list(inspect.signature(rp_job.get_stop_signals).parameters) == ["session"]


def test_uploads_look_as_the_sdks_own_do():
    for words in ('"charset":"utf-8"', '"Content-Type":"application/x-www-form-urlencoded"', '"X-Request-ID"'):
        assert words in source(rp_http)
    assert """url_template.replace("$ID",job["id"])+f"&isStream={is_stream}\"""" in source(rp_http)
    assert "JOB_STREAM_URL" in source(rp_http.stream_result)
    assert "JOB_DONE_URL" in source(rp_http.send_result)


def test_the_heartbeat_is_a_fork_that_names_the_jobs_held():
    assert "Process(" in source(rp_ping.Heartbeat.start_ping)
    jobs = worker_state.JobsProgress()
    jobs.add("a-job")
    assert jobs.get_job_list() == "a-job"
    jobs.remove("a-job")
    assert not jobs.get_job_list()
