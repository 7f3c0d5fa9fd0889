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
        return web.json_response({"jobs": {"inQueue": 3, "inProgress": 1, "completed": 1200, "failed": 2}})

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
    api.troubles["GET"] = [None, None, None, 403]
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
