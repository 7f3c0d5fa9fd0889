"""HTTP mode on real vLLM."""

import contextlib
import json
import socket

import httpx2
import openai
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import free_port
from tests.support.endpoint import in_thread, serving
from tests.support.processes import CLI, HANDLER, WITH_FAULTS, Product, cli, wait_until

KEY = "a-key-for-the-tests"
SLOW = {"ignore_eos": True, "vllm_xargs": {"fault": "slow", "seconds": 0.02}}


def ping(port):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/ping").status_code


@pytest.fixture(scope="module")
def server(one_layer):
    port, health_port = free_port(), free_port()
    env = {"WORKER_MODE": "HTTP", "PORT": str(port), "PORT_HEALTH": str(health_port), "API_KEY": KEY}
    env |= {"HEALTH_CHECK_PATH": "/alive", "FIT_CHECK": "warn"}  # or its template's lack of tools would come first
    env |= {"SERVED_MODEL_NAME": "m", "MAX_REQUEST_BYTES": "100000", "MAX_JOB_REPLAYS": "1"}
    env |= {"VLLM_EXTRA_ARGS": "--api-key one two"}
    env |= {"MAX_CONCURRENCY": "2", "MAX_QUEUED_REQUESTS": "1"}
    env |= {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    traces = []

    async def collect(request):
        traces.append(await request.read())
        return web.Response()

    with (
        in_thread(serving(collect)) as collector,
        Product(HANDLER, one_layer | WITH_FAULTS | env | {"OTLP_TRACES_ENDPOINT": collector}) as server,
    ):
        server.traces = traces
        server.first_ping = wait_until(lambda: ping(health_port))
        wait_until(lambda: ping(health_port) == 200)
        server.url, server.port, server.health_port = f"http://127.0.0.1:{port}", port, health_port
        server.http = httpx2.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        yield server


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return next(s.value for f in families for s in f.samples if s.name == f"vllm_worker_{name}" and s.labels == labels)


def test_ping_says_starting_and_then_ready_on_loopback_only(server):
    assert server.first_ping == 204
    assert [httpx2.get(server.url + path).status_code for path in ("/ping", "/alive")] == [200, 200]
    assert httpx2.get(f"http://127.0.0.1:{server.health_port}/v1/models").status_code == 404
    listening = [c.laddr.ip for c in server.family()[0].net_connections("tcp") if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"] * 2


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"Authorization": "Bearer one"}, 200),
        ({"x-api-key": "two"}, 200),
        ({"x-api-key": "one two"}, 401),
    ],
)
def test_the_key(server, headers, status):
    assert httpx2.get(f"{server.url}/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        ("/v1/completions", b'{"prompt": "Hi", "max_tokens": 1}', 200),
        ("/openai/v1/completions", b'\xef\xbb\xbf{"prompt": "Hi", "max_tokens": 1}', 200),
        ("/v1/completions", b'{"prompt": "Hi", "temperature": -1, "stream": true}', 400),
        ("/v1/completions", b'{"prompt": "Hi", "model": "other"}', 404),
        ("/v1/completions", b'{"prompt": ', 400),
        ("/v1/completions", b"[" * 5000, 400),
        ("/v1/completions", b" " * 100_001, 413),
        ("/sleep", b"{}", 404),
    ],
    ids=range(8),
)
def test_status_codes(server, path, content, status):
    response = server.http.post(path, content=content)
    assert response.status_code == status
    assert status == 200 or (response.json()["error"]["status"], "Retry-After" in response.headers) == (status, False)


def test_a_disconnect_aborts_the_request(server):
    cancelled = server.log.count(" cancelled: ")
    with server.openai.completions.create(
        model="m", prompt="Hi", max_tokens=4000, stream=True, extra_body=SLOW
    ) as stream:
        next(stream)
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 4000} | SLOW, timeout=0.5)
    server.wait_for_log(" cancelled: ", cancelled + 2)
    assert metric(server, "requests_in_flight") == 0


@pytest.mark.feature("resume")
def test_a_crash_is_survived_and_counted(server):
    ask = {"model": "m", "prompt": "Hi", "max_tokens": 60, "temperature": 0, "extra_body": SLOW}
    stream = server.openai.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    doomed = server.openai.completions.create(**ask | {"temperature": 1}, stream=True, presence_penalty=1)
    next(stream), next(doomed)
    server.engine_core().kill()
    with pytest.raises(openai.APIError, match="SIGKILL"):
        list(doomed)
    assert list(stream)[-1].usage.completion_tokens == 60
    assert metric(server, "engine_restarts_total", code="engine_dead") == 1
    assert metric(server, "failures_total", code="engine_dead") == 1


def test_past_the_queue_a_caller_is_told_to_come_back(server):
    body = json.dumps({"prompt": "Hi", "max_tokens": 4000} | SLOW)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    with contextlib.ExitStack() as held:
        for _ in range(3):
            held.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall((head + body).encode())
        wait_until(lambda: metric(server, "requests_in_flight") == 3)
        response = server.http.post("/v1/completions", json={"prompt": "Hi"})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "5")
        assert ping(server.port) == 200
    wait_until(lambda: metric(server, "requests_in_flight") == 0)


def test_a_caller_can_put_neither_a_key_nor_a_line_into_the_log(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    forged = {
        "prompt": "Hi",
        "max_tokens": 1,
        "request_id": "a\nFORGED line",
        "structured_outputs": {"grammar": "root ::= root"},
    }
    server.http.post("/v1/completions", json=forged)
    server.wait_for_log("aiohttp.server")
    assert KEY not in server.log
    assert "\nFORGED" not in server.log and "] FORGED" not in server.log


def test_a_request_id_is_returned_logged_and_traced(server):
    headers = {"X-Request-Id": "mine-1", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}, headers=headers)
    assert response.headers["X-Request-Id"] == "mine-1"
    server.wait_for_log("job 'mine-1' completed")
    wait_until(lambda: any(b"mine-1" in spans and b"\xab" * 16 in spans for spans in server.traces))
    assert "vllm:kv_cache_usage_perc" in server.http.get("/metrics").text


def test_smoke_command(server):
    assert cli("smoke", server.url, "--key", KEY).returncode == 0
    assert "the key was refused" in cli("smoke", server.url, "--key", "wrong").stdout


def test_a_broken_deployment_stays_routed_and_explains_itself():
    port = free_port()
    with Product([*CLI, "http", "--port", str(port)], {"MODEL_NAME": "/no/such/folder"}):
        wait_until(lambda: ping(port) == 200)
        response = httpx2.get(f"http://127.0.0.1:{port}/v1/models")
        assert (response.status_code, response.json()["error"]["code"]) == (500, "model_not_found")
        assert response.headers["x-should-retry"] == "false"


def test_half_an_emoji_is_served(server):
    reply = server.http.post("/tokenize", content=json.dumps({"prompt": "Look: \ud83d"})).json()
    assert reply["tokens"] == server.http.post("/tokenize", json={"prompt": "Look: \ufffd"}).json()["tokens"]


def test_one_warning_names_the_setting_that_every_tool_call_lacks(server):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="tool choice requires"):
            server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], tools=tools)
    server.wait_for_log('"auto" tool choice requires --enable-auto-tool-choice', count=2)
    assert server.log.count("Every request with tools fails. Set TOOL_CALL_PARSER=auto") == 1
    assert "TOOL_CALL_PARSER=auto" in cli("diagnose", "-", stdin=server.log).stdout
