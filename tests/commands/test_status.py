import json

import pytest
from aiohttp import web

from tests.support.endpoint import in_thread, serving
from tests.support.runpod_api import job_urls, worker

TOO_OLD = "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def calls(prod):
    """What reaches the endpoint's own URL."""
    calls = []

    async def handle(request):
        calls.append((request.method, request.path))
        return web.json_response(
            {"jobs": {"inQueue": prod.get("waiting", 3), "inProgress": 1, "completed": 1200, "failed": 2}}
        )

    with in_thread(serving(handle)) as url:
        prod["requestUrls"] = job_urls(url)
        yield calls


def test_one_screen_has_it_all_and_wakes_no_worker(api, prod, calls, command):
    command("deploy", "--name", "prod", "--env", "MY_KEY=open-sesame", "--yes")
    api.workers += [worker("a"), worker("b", "RUNNING", is_stale=True)]
    api.daily_usd = [100.0] + [1.25] * 30
    done = command("status", "prod")
    facts = ("2 of 2026-01-01 00:00 UTC, which changed env", "1 idle, 1 of an older", "3 waiting", "$37.50")
    assert (done.code, [fact for fact in facts if fact not in done.said]) == (0, [])
    assert len(done.out.splitlines()) <= 24

    as_json = command("status", prod["id"], "--json").out
    status = json.loads(as_json)
    assert (status["usd_last_30_days"], status["workers"], status["problems"]) == (37.5, {"idle": 1}, [])
    assert "sesame" not in done.out + as_json
    assert (set(calls), len(api.changes)) == ({("GET", "/health")}, 1)


def test_a_load_balancer_is_not_called_at_all(api, prod, calls, command):
    prod["type"] = "LOAD_BALANCER"
    assert (command("status", "prod").code, calls) == (0, [])


def test_a_sick_worker_is_named_with_its_cause(api, prod, calls, command):
    api.workers += [worker("a"), worker("b", "UNHEALTHY")]
    api.logs["b"] = TOO_OLD
    done = command("status", "prod")
    assert (done.code, "driver" in done.said) == (1, True)


def test_what_a_key_may_not_read_leaves_the_rest(api, prod, calls, command):
    api.troubles["GET"] = [None] * 5 + [403]
    done = command("status", "prod")
    assert (done.code, "The bill could not be read" in done.said, "3 waiting" in done.said) == (0, True, True)


@pytest.mark.parametrize(
    "words",
    [
        ("status", "prod"),
        ("smoke", "prod"),
        ("diagnose", "--endpoint", "prod"),
        ("deploy", "--name", "prod", "--image", "example/worker:v2", "--yes"),
        ("deploy", "--name", "prod", "--write", "-"),
    ],
    ids=lambda words: words[0],
)
def test_every_command_names_a_pause_and_its_cure(api, prod, calls, command, words):
    prod["workers"] |= {"min": 0, "max": 0}
    done = command(*words)
    assert ("is paused" in done.said, "--max-workers N" in done.said, api.changes) == (True, True, [])
    assert done.code == int(words[0] != "diagnose")


@pytest.mark.parametrize(("waiting", "code"), [(0, 0), (3, 1)])
def test_a_throttled_worker_is_a_problem_only_while_jobs_wait(api, prod, calls, command, waiting, code):
    prod["waiting"] = waiting
    api.workers.append(worker("left over", "THROTTLED"))
    assert command("status", "prod").code == code


def test_it_tells_what_callers_have_met(api, prod, calls, command):
    api.metrics["requests"] = [
        {"requests": 30, "failed": 1, "delayTimeMs": {"total": 190_000, "max": 90_000}},
        {"requests": 70, "failed": 0, "delayTimeMs": {"total": 10_000, "max": 400}},
    ]
    api.metrics["cold-starts"] = [{"count": 2, "durationMs": {"total": 150_000, "max": 88_000}}]
    said = command("status", "prod").said
    facts = ("100 requests, 1 failed; 2 cold starts", "2.0 s on average, 90 s at most", "75 s on average, 88 s at most")
    assert [fact for fact in facts if fact not in said] == []
    assert json.loads(command("status", "prod", "--json").out)["last_24_hours"]["cold_starts"] == 2


@pytest.mark.parametrize(("latest", "code"), [("TEST_FAILED", 1), ("FAILED", 1), ("COMPLETED", 0), ("BUILDING", 0)])
def test_a_github_build_that_failed_is_named_with_its_error(api, prod, calls, command, latest, code):
    build = {"id": "b2", "status": latest, "commitHash": "0a1b2c3d4e", "error": "The test job timed out"}
    api.builds = [build, build | {"id": "b1", "status": "FAILED"}]
    done = command("status", "prod")
    assert (done.code, "0a1b2c3" in done.said and "The test job timed out" in done.said) == (code, bool(code))


def test_codes_in_a_name_or_a_log_do_not_reach_the_terminal(api, prod, calls, command):
    prod["name"] = "prod\x1b]0;title\x07"
    prod["env"]["MODEL_NAME"] += "\x9b2J"
    api.workers.append(worker("sick", "UNHEALTHY"))
    api.logs["sick"] = f"{TOO_OLD} \x1b[2J\x1b]52;c;aGk=\x07"
    for words in (["status", prod["id"]], ["diagnose", "--endpoint", prod["id"]], ["status", "no\x1b[2Jne"]):
        done = command(*words)
        assert done.said.isprintable()
