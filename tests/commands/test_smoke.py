"""`smoke` against scripts, for what a real worker on loopback cannot show."""

import contextlib

import pytest
from aiohttp import web

from tests.support.endpoint import in_thread, serving
from tests.support.runpod_api import job_urls
from vllm_worker.endpoint import api as runpod_api
from vllm_worker.endpoint import smoke
from vllm_worker.endpoint.client import base_url, is_runpods
from vllm_worker.jobs import replies

NO_PARSER = b'{"error": {"message": "auto tool choice requires --enable-auto-tool-choice"}}'


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(runpod_api, "_FIRST_PAUSE_S", 0)
    monkeypatch.setattr(smoke, "_BETWEEN_LOOKS_S", 0)
    with contextlib.ExitStack() as stack:
        yield lambda handle: stack.enter_context(in_thread(serving(handle)))


def load_balancer(statuses, *, has_tools=False, answers=None, headers=None):
    """`answers` has the content and the finish reason of the model, "m", and of each adapter."""
    answers = answers or {"m": ("a", "stop")}

    async def handle(request):
        body = await request.json() if request.can_read_body else {}
        if statuses.get(request.path):
            return web.Response(status=statuses[request.path].pop(0), text="no workers available")
        if request.path == "/openai/v1/completions":
            return web.Response(text='data: {"choices": [{"index": 0, "text": "a"}]}\n\ndata: [DONE]\n\n')
        if request.path == "/tokenize":
            return web.json_response({"count": 99 if has_tools and "tools" in body else 9})
        if "tools" in body:
            return web.json_response({"error": replies.error_of_response("", 400, NO_PARSER).to_dict()}, status=400)
        if headers is not None:
            headers.append(request.headers.get("Authorization"))
        content, finish_reason = answers[body.get("model", "m")]
        choice = {"text": "a", "message": {"content": content}, "finish_reason": finish_reason}
        models = [{"id": name, "max_model_len": 4096, "parent": None if name == "m" else "m"} for name in answers]
        return web.json_response({"data": models, "choices": [choice]})

    return handle


def test_it_waits_for_a_cold_load_balancer_and_asks_again_after_a_hiccup(command, serve):
    done = command("smoke", serve(load_balancer({"/health": [400, 502], "/openai/v1/models": [502]})))
    assert (done.code, done.out.count("no worker is up yet"), "has no tools" in done.out) == (0, 2, True)


def test_tools_that_are_refused_fail_smoke_but_no_release_that_never_had_them(api, prod, command, serve):
    url = serve(load_balancer({}, has_tools=True))
    done = command("smoke", url)
    assert (done.code, "FAILED tools" in done.out, "TOOL_CALL_PARSER=auto" in done.out) == (1, True, True)

    prod |= {"type": "LOAD_BALANCER", "scaling": {"type": "REQUEST_COUNT", "requestCount": 4}}
    prod["requestUrls"] = {"base": url, "health": f"{url}/ping"}
    prod["env"]["OPENAI_SERVED_MODEL_NAME_OVERRIDE"] = "m"
    update = ("deploy", "--name", "prod", "--yes", "--env")
    assert command(*update, "SEED=1", waits=True).code == 0
    assert "taken back" in command(*update, "TOOL_CALL_PARSER=hermes", waits=True).out


@pytest.mark.parametrize("by", ["name", "id"])
def test_with_no_card_free_it_says_so_and_cancels_its_job(api, prod, command, serve, by):
    posts = []

    async def handle(request):
        posts.extend([request.path] * (request.method == "POST"))
        return web.json_response({"id": "job", "status": "IN_QUEUE", "jobs": {}, "workers": {"throttled": 2}})

    prod["requestUrls"] = job_urls(serve(handle))
    done = command("smoke", prod[by], "--timeout", "0.3")
    assert (done.code, "no free GPU" in done.out, posts) == (1, True, ["/run", "/cancel/job"])


def test_an_empty_account_is_quoted(command, serve):
    async def handle(request):
        return web.json_response(
            {"jobs": {}} if request.method == "GET" else {"error": "Insufficient Balance"},
            status=200 if request.method == "GET" else 402,
        )

    assert "Insufficient Balance" in command("smoke", serve(handle)).out


@pytest.mark.parametrize("endpoint_id", ["abc123def456", "vllm-abcdefgh123456"])
@pytest.mark.parametrize("typed", ["{}", " 'api.runpod.ai/v2/{}/' ", "https://api.runpod.ai/v2/{}/openai/v1"])
def test_it_takes_an_endpoints_id_or_any_of_its_urls(typed, endpoint_id):
    assert base_url(typed.format(endpoint_id)) == f"https://api.runpod.ai/v2/{endpoint_id}"


@pytest.mark.parametrize(
    ("answers", "code", "said"),
    [
        ({"m": ("Arr, a pirate.\x1b[2J", "stop")}, 0, "it says: 'Arr, a pirate."),
        ({"m": (None, "stop")}, 1, "FAILED chat: The model finished a reply with no content"),
        ({"m": ("Hi. user: more", "length")}, 0, "The model did not stop"),
        ({"m": (None, "length")}, 0, "still thinking"),
        ({"m": ("a", "stop"), "sql": (" ", "stop")}, 1, "FAILED adapters: 'sql' finished a reply with no content"),
        ({"m": ("a", "stop"), "sql": ("a", "length")}, 0, "'sql' did not stop"),
    ],
)
def test_it_judges_the_answers(command, serve, answers, code, said):
    done = command("smoke", serve(load_balancer({}, answers=answers)))
    assert (done.code, said in done.out, "\x1b" in done.out) == (code, True, False)


@pytest.mark.parametrize(("flags", "sent"), [((), None), (("--key", "its-own"), "Bearer its-own")])
def test_the_accounts_key_goes_to_no_other_host(command, serve, flags, sent):
    headers = []
    command("smoke", serve(load_balancer({}, headers=headers)), *flags, RUNPOD_API_KEY="the-accounts-key")
    assert set(headers) == {sent}


def test_runpods_hosts():
    its_own = ["https://api.runpod.ai/v2/abc", "https://abc.api.runpod.ai"]
    others = ["http://api.runpod.ai/v2/a", "https://api.runpod.ai.example", "https://a-8000.proxy.runpod.net"]
    others += ["https://api.runpod.ai@example.com", "https://notapi.runpod.ai", "https://example.com/.api.runpod.ai"]
    assert list(filter(is_runpods, its_own + others)) == its_own


def test_a_key_that_no_header_can_hold_gets_a_message(command, serve):
    assert "no HTTP header can hold" in command("smoke", serve(load_balancer({})), "--key", "schl\u00fcssel").err
