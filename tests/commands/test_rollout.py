"""`deploy` succeeds only when a worker of the new release answers. The workers here are scripts."""

import contextlib
import threading

import pytest
from aiohttp import web

from tests.support.endpoint import in_thread, serving
from tests.support.runpod_api import job_urls, worker
from vllm_worker.commands import deploy, smoke
from vllm_worker.endpoint import rollout
from vllm_worker.failures import Code, Failure

UPDATE = ("deploy", "--name", "prod", "--image", "example/worker:new", "--yes")
OLD = worker("old", is_stale=True)
TOO_OLD = "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
PULLS = {
    "error pulling image: Error response from daemon: manifest unknown": "no such image or tag",
    'error pulling image: Head "https://registry.example/v2/a/manifests/v1": unauthorized': "--registry",
    "Error response from daemon: pull access denied for a/b, repository does not exist": "--registry",
    "exec /usr/bin/python3: exec format error": "--platform linux/amd64",
    "toomanyrequests: You have reached your pull rate limit": "limits how often",
}


@pytest.fixture
def replies(prod, monkeypatch):
    """What the endpoint's URL says to each look at a job, or at a load balancer. The last one is repeated."""
    replies = []

    async def handle(request):
        if request.method == "POST":
            return web.json_response({"id": "job"})
        reply = replies.pop(0) if replies[1:] else replies[0]
        reply = reply() if callable(reply) else reply
        return web.Response(status=reply, text="no") if isinstance(reply, int) else web.json_response(reply)

    async def passes(*_):
        return smoke.TEXT

    monkeypatch.setattr(deploy, "smoke", passes)
    monkeypatch.setattr(rollout, "_AFTER_AN_OLD_ANSWER_S", 0)
    monkeypatch.setattr(rollout, "_MOST_THROTTLED_S", 0.2)
    with contextlib.ExitStack() as stack:
        prod["requestUrls"] = job_urls(stack.enter_context(in_thread(serving(handle))))
        yield replies


def listing(model):
    return {"data": [{"id": model}]}


def job(worker_id, model):
    return {"status": "COMPLETED", "workerId": worker_id, "output": [listing(model)]}


@pytest.mark.parametrize(("line", "said"), PULLS.items())
def test_a_pull_that_fails_is_named_while_an_old_worker_serves(api, replies, small, command, line, said):
    replies.append(job("old", small))
    api.workers += [OLD, worker("new", "INITIALIZING")]
    api.logs["new"] = line
    done = command(*UPDATE, waits=True)
    assert (done.code, said in done.err, "To go back" in done.out) == (1, True, True)
    assert said in command("diagnose", "--endpoint", "prod").out


def test_it_waits_through_a_pull_old_answers_and_a_hiccup(api, replies, small, command):
    def comes_up():
        api.workers[1]["status"] = "RUNNING"
        return job("new", small)

    api.workers += [OLD, worker("new", "INITIALIZING")]
    replies += [job("old", small), {"status": "IN_QUEUE"}, 502, job("old", small), comes_up]
    done = command(*UPDATE, waits=True)
    assert (done.code, api.workers[1]["status"]) == (0, "RUNNING")
    assert "1 initializing; 1 of the old release" in done.out


def test_old_answers_alone_are_no_success(api, replies, small, command):
    api.workers.append(OLD)
    replies.append(job("old", small))
    assert "No worker of the new release has answered" in command(*UPDATE, "--timeout", "0.5", waits=True).err


def test_another_model_is_no_success(api, replies, command):
    api.workers.append(worker("new"))
    replies.append(job("new", "org/baked"))
    assert "serves 'org/baked'" in command(*UPDATE, waits=True).err


def test_the_new_releases_own_failure_is_passed_on(api, replies, command):
    gated = Failure(Code.MODEL_GATED, "HF_TOKEN is not set.", "Set it.")
    replies.append({"status": "FAILED", "workerId": "new", "error": gated.to_json()})
    assert gated.to_text() in command(*UPDATE, waits=True).err


def test_throttled_workers_are_named(api, replies, command):
    api.workers += [worker("a", "THROTTLED"), worker("b", "THROTTLED")]
    replies.append({"status": "IN_QUEUE"})
    assert "workers are throttled" in command(*UPDATE, waits=True).err
    assert "workers are throttled" in command("diagnose", "--endpoint", "prod").out


def test_a_load_balancer_counts_once_it_is_warm_and_no_old_worker_is_left(api, prod, replies, small, command):
    def old_one_leaves():
        api.workers[:] = [worker("new")]
        return listing(small)

    prod |= {"type": "LOAD_BALANCER", "scaling": {"type": "REQUEST_COUNT", "requestCount": 4}}
    api.workers.append(OLD)
    replies += [400, listing(small), 502, old_one_leaves, listing(small), 500]
    assert command(*UPDATE, waits=True).code == 0
    assert replies == [500]


def test_diagnose_passes_over_stale_workers(api, command):
    assert "no workers now" in command("diagnose", "--endpoint", "known").out
    api.workers.append(worker("old", "UNHEALTHY", is_stale=True))
    api.logs |= {"old": TOO_OLD, "well": "Ready.", "sick": f"Starting.\n{TOO_OLD}"}
    assert "only stale ones" in command("diagnose", "--endpoint", "known").out
    api.workers += [worker("well"), worker("sick")]
    api.troubles["GET"] = [500, None, 429]
    done = command("diagnose", "--endpoint", "https://api.runpod.ai/v2/known/runsync", "--json")
    assert (done.code, '"worker": "sick"' in done.out, "driver" in done.out) == (0, True, True)
    assert "HTTP 404" in command("diagnose", "--endpoint", "unknown").err


def test_the_hubs_refusal_is_not_taken_for_a_registrys(command, tmp_path):
    (tmp_path / "log").write_text("INFO: a caller got 401 Unauthorized\nOSError: [Errno 8] Exec format error?")
    assert "image" not in command("diagnose", tmp_path / "log").out


def test_smoke_waits_for_a_cold_load_balancer_and_asks_again_after_a_hiccup(command, monkeypatch):
    statuses = {"/health": [400, 502], "/openai/v1/models": [502]}

    async def handle(request):
        if statuses.get(request.path):
            return web.Response(status=statuses[request.path].pop(0), text="no workers available")
        if request.path == "/openai/v1/completions":
            return web.Response(text='data: {"choices": [{"index": 0, "text": "a"}]}\n\ndata: [DONE]\n\n')
        return web.json_response(listing("m") | {"choices": [{"text": "a"}]})

    monkeypatch.setattr(smoke, "_PAUSES_S", (0, 0, 0))
    with in_thread(serving(handle)) as url:
        done = command("smoke", url)
    assert (done.code, done.out.count("no worker is up yet")) == (0, 2)


def test_a_check_that_an_old_worker_may_have_failed_is_made_again_without_it(api, replies, small, command, monkeypatch):
    async def fails_while_it_is_up(*_):
        if OLD not in api.workers:
            return smoke.TEXT
        threading.Timer(0.5, api.workers.remove, [OLD]).start()

    monkeypatch.setattr(deploy, "smoke", fails_while_it_is_up)
    api.workers += [OLD, worker("new")]
    replies.append(job("new", small))
    assert command(*UPDATE, waits=True).code == 0
