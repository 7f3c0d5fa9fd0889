"""`deploy` succeeds only when a worker of the new release answers. The workers here are scripts."""

import contextlib
import copy
import threading
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.endpoint import in_thread, serving
from tests.support.runpod_api import as_made_by, job_urls, worker
from vllm_worker.endpoint import api as runpod_api
from vllm_worker.endpoint import rollout
from vllm_worker.endpoint.samples import TEXT
from vllm_worker.endpoint.settings import from_api
from vllm_worker.endpoint.smoke import Outcome
from vllm_worker.failures import Code, Failure

UPDATE = ("deploy", "--name", "prod", "--image", "example/worker:new", "--yes")
AS_SHIPPED = {name: getattr(rollout, name) for name in ("_FIRST_POLL_S", "_SLOWEST_POLL_S", "_BETWEEN_LOGS_S")}
QUIET_LOG_S = runpod_api._QUIET_LOG_S
OLD = worker("old", is_stale=True)
TOO_OLD = "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."
PULLS = {
    "error pulling image: Error response from daemon: manifest unknown": "no such image or tag",
    'error pulling image: Head "https://registry.example/v2/a/manifests/v1": unauthorized': "--registry",
    "Error response from daemon: pull access denied for a/b, repository does not exist": "--registry",
    "exec /usr/bin/python3: exec format error": "--platform linux/amd64",
}


@pytest.fixture
def posts():
    return []


@pytest.fixture
def refusals():
    """What the job API says to the next jobs."""
    return []


@pytest.fixture
def replies(prod, posts, refusals, monkeypatch):
    """What the endpoint's URL says to each look at a job, or at a load balancer. The last one is repeated."""
    replies = []

    async def handle(request):
        if request.method == "POST":
            posts.append(request.path)
            status, body = refusals.pop(0) if refusals else (200, {"id": "job"})
            return web.json_response(body, status=status)
        reply = replies.pop(0) if replies[1:] else replies[0]
        reply = reply() if callable(reply) else reply
        if isinstance(reply, int):
            return web.Response(status=reply, text="no")
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    monkeypatch.setattr(rollout, "smoke", lambda *_, **__: Outcome(TEXT))
    monkeypatch.setattr(rollout, "_AFTER_AN_OLD_ANSWER_S", 0)
    monkeypatch.setattr(rollout, "_MAX_STUCK_S", 0.2)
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
    assert (done.code, said in done.err, "taken back" in done.out) == (1, True, True)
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


GATED = Failure(Code.MODEL_GATED, "HF_TOKEN is not set.", "Set it.")
FAILED_JOB = {"status": "FAILED", "workerId": "new", "error": GATED.to_json()}


def test_a_release_that_fails_is_taken_back_whole(api, prod, replies, command):
    def runpod_lowers_its_workers():
        prod["workers"] |= {"min": 0, "max": 0}
        return FAILED_JOB

    prod["env"]["MY_KEY"] = "open-sesame"
    before = copy.deepcopy(prod)
    replies.append(runpod_lowers_its_workers)
    changes = (*UPDATE, "--env", "SEED=1", "--unset", "MY_KEY", "--idle-timeout", "9")
    done = command(*changes, waits=True)
    assert (done.code, GATED.to_text() in done.err, "has been taken back" in done.out) == (1, True, True)
    assert prod == before
    assert command(*changes, "--diff").code == 3


def test_keep_failed_leaves_it(api, prod, replies, command):
    replies.append(FAILED_JOB)
    done = command(*UPDATE, "--keep-failed", waits=True)
    assert (done.code, prod["image"], "vllm-worker rollback" in done.out) == (1, "example/worker:new", True)


def test_workers_that_keep_crashing_for_no_known_cause_are_taken_back(api, prod, replies, command):
    api.workers += [worker("a", "UNHEALTHY"), worker("b", "THROTTLED")]
    replies.append({"status": "IN_QUEUE"})
    assert "unhealthy" in command(*UPDATE, waits=True).err
    assert prod["image"] == "example/worker:v0.3.0"


def test_a_way_back_that_is_refused_is_said_with_both_causes(api, prod, replies, command):
    replies.append(FAILED_JOB)
    api.troubles["PATCH"] = [None, "Not today."]
    done = command(*UPDATE, waits=True)
    assert all(text in done.said for text in (GATED.message, "could not be taken back", "Not today."))


def test_a_release_that_waits_for_its_image_stays(api, prod, replies, posts, command):
    api.workers.append(worker("new", "INITIALIZING"))
    replies.append({"status": "IN_QUEUE"})
    done = command(*UPDATE, "--timeout", "0.5", waits=True)
    assert (done.code, prod["image"], "The release stays" in done.out) == (1, "example/worker:new", True)
    assert posts == ["/run", "/cancel/job"]


def test_a_change_of_scaling_pays_for_no_start(api, prod, replies, posts, command):
    done = command("deploy", "--name", "prod", "--max-workers", "9", "--idle-timeout", "9", "--yes", waits=True)
    assert (done.code, prod["workers"]["max"], posts) == (0, 9, [])


@pytest.mark.parametrize(("status", "words"), [(402, "Insufficient Balance"), (403, "Forbidden"), (400, "Too large")])
def test_a_refusal_of_the_job_api_is_quoted_at_once(api, prod, replies, refusals, posts, command, status, words):
    refusals += [(status, {"error": words})] * 5
    done = command(*UPDATE, waits=True)
    assert (done.code, words in done.err, posts, prod["image"]) == (1, True, ["/run"], "example/worker:new")
    assert ("Add credit" in done.err) == (status == 402)


def test_an_endpoint_that_was_just_resumed_is_waited_for(api, prod, replies, refusals, small, command):
    prod["workers"] |= {"min": 0, "max": 0}
    refusals += [(409, {"code": "ENDPOINT_PAUSED"})] * 3
    replies.append(job("new", small))
    done = command(*UPDATE, "--max-workers", "2", waits=True)
    assert (done.code, done.out.count("ENDPOINT_PAUSED")) == (0, 1)


def test_throttled_workers_are_named_and_the_release_stays(api, prod, replies, command):
    api.workers += [worker("a", "THROTTLED"), worker("b", "THROTTLED")]
    replies.append({"status": "IN_QUEUE"})
    assert "workers are throttled" in command(*UPDATE, waits=True).err
    assert prod["image"] == "example/worker:new"
    assert "workers are throttled" in command("diagnose", "--endpoint", "prod").out


def test_a_load_balancer_counts_once_it_is_warm_and_no_old_worker_is_left(api, prod, replies, small, command):
    def old_one_leaves():
        api.workers[:] = [worker("new")]
        return listing(small)

    prod |= {"type": "LOAD_BALANCER", "scaling": {"type": "REQUEST_COUNT", "requestCount": 4}}
    api.workers.append(OLD)
    replies += [400, listing(small), 502, old_one_leaves, listing(small), 500]
    prod["env"]["API_KEY"] = "open-sesame"
    done = command(*UPDATE, waits=True)
    assert (done.code, replies) == (0, [500])
    assert '"x-api-key": os.environ["API_KEY"]' in done.out


def test_diagnose_passes_over_stale_workers(api, prod, command):
    prod["id"] = "known"
    assert "no workers now" in command("diagnose", "--endpoint", "known").out
    api.workers.append(worker("old", "UNHEALTHY", is_stale=True))
    api.logs |= {"old": TOO_OLD, "well": "Ready.", "sick": f"Starting.\n{TOO_OLD}"}
    assert "only stale ones" in command("diagnose", "--endpoint", "known").out
    api.workers += [worker("well"), worker("sick")]
    api.troubles["GET"] = [500, None, 429]
    done = command("diagnose", "--endpoint", "https://api.runpod.ai/v2/known/runsync", "--json")
    assert (done.code, '"worker": "sick"' in done.out, "driver" in done.out) == (0, True, True)
    assert "no endpoint" in command("diagnose", "--endpoint", "unknown").err


def test_the_hubs_refusal_is_not_taken_for_a_registrys(command, tmp_path):
    (tmp_path / "log").write_text("INFO: a caller got 401 Unauthorized\nOSError: [Errno 8] Exec format error?")
    assert "image" not in command("diagnose", tmp_path / "log").out


@pytest.mark.parametrize("fails_again", [False, True])
def test_a_check_is_made_again_without_the_old_workers(api, prod, replies, small, command, monkeypatch, fails_again):
    def fails_while_one_is_up(*_, **__):
        if OLD in api.workers:
            threading.Timer(0.5, api.workers.remove, [OLD]).start()
        elif not fails_again:
            return Outcome(TEXT)
        return Outcome(None, "chat: no", is_the_workers_fault=True)

    monkeypatch.setattr(rollout, "smoke", fails_while_one_is_up)
    api.workers += [OLD, worker("new")]
    replies.append(job("new", small))
    done = command(*UPDATE, waits=True)
    assert (done.code, prod["image"] == "example/worker:v0.3.0") == (int(fails_again), fails_again)


@pytest.mark.parametrize(
    "log",
    [
        "toomanyrequests: You have reached your pull rate limit",
        "toomanyrequests: You have reached your pull rate limit\n0a1b2c Pull complete",
        "error pulling image: manifest unknown\n0a1b2c Downloading 5MB/3GB",
        '{"level": "WARNING", "source": "vllm", "message": "[Errno 13] Permission denied: \'/x\'"}',
    ],
)
def test_what_may_pass_takes_no_release_back(api, prod, replies, command, log):
    api.workers.append(worker("new", "INITIALIZING"))
    api.logs["new"] = log
    replies.append({"status": "IN_QUEUE"})
    done = command(*UPDATE, "--timeout", "1", waits=True)
    assert (prod["image"], "The release stays" in done.out) == ("example/worker:new", True)
    assert "refused" not in done.said


def test_a_refused_pull_counts_only_if_it_is_still_there_at_the_next_look(api, prod, replies, small, command):
    def goes_on():
        if sum("/logs" in path for path in api.asked):
            api.logs["new"] += "\n0a1b2c Pull complete"
        return {"status": "IN_QUEUE"}

    api.workers.append(worker("new", "INITIALIZING"))
    api.logs["new"] = "error pulling image: manifest unknown"
    replies.append(goes_on)
    assert "The release stays" in command(*UPDATE, "--timeout", "1.5", waits=True).out


def test_a_load_balancers_reply_names_its_worker(api, prod, replies, small, command):
    def answer_of(worker_id):
        return lambda: web.json_response(listing(small), headers={"X-Runpod-Worker-Id": worker_id})

    prod |= {"type": "LOAD_BALANCER", "scaling": {"type": "REQUEST_COUNT", "requestCount": 4}}
    api.workers += [OLD, worker("new")]
    replies += [answer_of("old"), answer_of("new"), 500]
    assert (command(*UPDATE, "--timeout", "5", waits=True).code, replies) == (0, [500])


@pytest.mark.parametrize("maker", ["hub", "console", "github"])
@pytest.mark.parametrize("change", [("--gpu", "H100"), ("--image", "example/worker:v0.5.0-vllm0.36")])
def test_any_makers_endpoint_is_changed_taken_back_and_not_rolled_forward(
    api, prod, replies, small, command, maker, change
):
    prod |= as_made_by(maker, small)
    before = from_api(copy.deepcopy(prod))
    replies.append(FAILED_JOB)
    done = command("deploy", "--name", "prod", *change, "--yes", waits=True)
    assert ("has been taken back" in done.out, len(api.changes), from_api(prod)) == (True, 2, before)

    done = command("rollback", "prod", "--yes")
    assert (done.code, "took back" in done.err, from_api(prod)) == (1, True, before)
    assert command("deploy", "--name", "prod", *change, "--yes").code == 0  # this time it works
    assert (command("rollback", "prod", "--yes").code, from_api(prod)) == (0, before)


def test_a_long_wait_stays_well_inside_runpods_limit_of_requests(api, prod, replies, command, monkeypatch):
    clock = SimpleNamespace(now_s=0)
    sleeps = SimpleNamespace(monotonic=lambda: clock.now_s, sleep=lambda s: setattr(clock, "now_s", clock.now_s + s))
    for name, seconds in AS_SHIPPED.items():
        monkeypatch.setattr(rollout, name, seconds)
    monkeypatch.setattr(rollout, "time", sleeps)
    monkeypatch.setattr(runpod_api, "_QUIET_LOG_S", 0.01)
    api.workers += [worker(name, "INITIALIZING") for name in "abcde"]
    replies.append({"status": "IN_QUEUE"})
    command(*UPDATE, "--timeout", "600", waits=True)
    assert len(api.asked) < 7200 / 6 / 4


def test_a_log_whose_first_byte_is_slow_is_read(api, prod, command, monkeypatch):
    monkeypatch.setattr(runpod_api, "_QUIET_LOG_S", QUIET_LOG_S / 5)
    api.first_log_byte_s = 3 / 5
    api.workers.append(worker("sick", "UNHEALTHY"))
    api.logs["sick"] = TOO_OLD
    assert "driver" in command("diagnose", "--endpoint", "prod").out
