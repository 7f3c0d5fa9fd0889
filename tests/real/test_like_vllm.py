"""The same flags and the same requests go to `vllm serve`, to the worker in HTTP mode, and through its queue."""

import json
import os
import random
import shlex
import socket
import struct
import subprocess

import httpx2
import pytest

from benchmarks.rig import free_port
from tests.support.endpoint import deployed, events_in
from tests.support.models import safetensors, write_files
from tests.support.processes import HANDLER, WITH_FAULTS, Product, wait_until
from vllm_worker.engine.installation import Installation, engine_environment

KEY = "a-key-for-the-tests"
FLAGS = shlex.split(f"""
    --served-model-name m --dtype float32 --enforce-eager --max-model-len 512 --kv-cache-memory-bytes 50000000
    --api-key {KEY} --middleware gatekeeper.guard --root-path /llm --allowed-origins '["https://app.example"]'
    --sse-keep-alive-interval 1 --enable-request-id-headers --enable-tokenizer-info-endpoint
    --enable-server-load-tracking --enable-prompt-embeds --enable-lora --enable-scale-out
    --enable-auto-tool-choice --tool-call-parser hermes --logits-processors faults:Faults
""")
VARIABLES = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
VARIABLES["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "120"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "m", "prompt": "Hi", "max_tokens": 3, "temperature": 0}
ORIGIN = {"Origin": "https://app.example"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}

OF_THE_SERVER = {"date", "server", "content-length", "transfer-encoding", "x-request-id", "x-should-retry"}
OF_THE_WORKERS_STREAMS = {"cache-control", "x-accel-buffering"}
NEW_EACH_TIME = {"id", "item_id", "created", "created_at", "completed_at", "system_fingerprint", "request_id"}


class Servers:
    def __init__(self, plain_port, port, worker, queue):
        self.plain, self.http = (
            httpx2.Client(base_url=f"http://127.0.0.1:{each}", headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
            for each in (plain_port, port)
        )
        self.port, self.worker, self.queue = port, worker, queue

    def in_flight(self):
        return float(self.http.get("/metrics").text.partition("\nvllm_worker_requests_in_flight ")[2].split()[0])


@pytest.fixture(scope="module")
def servers(varied, schema):
    plain_port, port = free_port(), free_port()
    env = VARIABLES | {"PYTHONPATH": WITH_FAULTS["PYTHONPATH"]}
    server = "vllm.entrypoints.launchers.api_server.entry"  # the CPU build's `vllm serve` does not find its version
    serve = [Installation.find(os.environ).python, "-m", server, "--model", varied["MODEL_NAME"]]
    ours = env | varied | {"VLLM_EXTRA_ARGS": shlex.join(FLAGS), "CLIENT_STALL_TIMEOUT": "2"}
    ours["FIT_CHECK"] = "warn"  # so that tools get through, which its template ignores
    with (
        Product([*serve, *FLAGS, "--host=127.0.0.1", f"--port={plain_port}"], engine_environment(env, schema)) as plain,
        Product(HANDLER, ours | {"WORKER_MODE": "http", "PORT": str(port)}) as worker,
        deployed(ours) as queue,
    ):
        servers = Servers(plain_port, port, worker, queue)
        worker.wait_for_log("Listening on")
        with servers.http.stream("POST", "/v1/completions", json=ASK | {"stream": True}) as early:
            servers.while_starting = early.read().decode()
        wait_until(lambda: "Application startup complete" in plain.log or plain.process.poll() is not None, 300)
        yield servers


def seeded_requests(count=40):
    chance = random.Random(0)
    options = {
        "n": 2,
        "stop": ["e"],
        "top_k": 5,
        "top_p": 0.9,
        "min_tokens": 2,
        "presence_penalty": 0.5,
        "logit_bias": {str(token): 1 for token in range(500)},
        "structured_outputs": {"choice": ["yes", "no"]},
        "return_token_ids": True,
        "max_tokens": 10_000,
        "temperature": -1,
    }
    for seed in range(count):
        route, body = chance.choice(
            [("/v1/completions", {"prompt": "Once"}), ("/v1/chat/completions", {"messages": HELLO})]
        )
        body |= {"model": "m", "max_tokens": 6, "seed": seed, "temperature": chance.choice([0, 1])}
        yield route, body | dict(chance.sample(sorted(options.items()), 2)) | {"stream": chance.random() < 0.5}


REQUESTS = [
    *seeded_requests(),
    ("/v1/completions", ASK | {"logprobs": 2, "echo": True}),
    ("/v1/completions", ASK | {"logit_bias": {str(token): 1 for token in range(5000)}}),
    ("/v1/completions", ASK | {"structured_outputs": {"regex": ".{1,1000}"}, "max_tokens": 40}),
    ("/v1/completions", ASK | {"structured_outputs": {"regex": r"(\S+ ){1,400}"}, "max_tokens": 40}),
    ("/v1/completions", ASK | {"model": "other"}),
    ("/v1/completions/render", ASK),
    ("/invocations", ASK),
    ("/invocations", {"model": "m", "messages": HELLO, "max_tokens": 3, "temperature": 0, "stream": True}),
    ("/v1/messages", {"model": "m", "messages": HELLO, "max_tokens": 3, "temperature": 0}),
    ("/v1/responses", {"model": "m", "input": "Hi", "max_output_tokens": 3, "temperature": 0}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "temperature": 0, "metadata": {"image_url": "a.png"}}),
    ("/v1/chat/completions/batch", {"model": "m", "messages": [HELLO] * 2, "max_tokens": 2, "temperature": 0}),
    ("/v1/embeddings", {"model": "m", "input": "Hi"}),
    ("/tokenize", {"model": "m", "messages": HELLO}),
    ("/detokenize", {"model": "m", "tokens": [1, 500]}),
    ("/tokenizer_info", None),
    ("/load", None),
    ("/version", None),
]


def meaning(value):
    if isinstance(value, dict):
        return {key: meaning(inner) for key, inner in value.items() if key not in NEW_EACH_TIME}
    if isinstance(value, list):
        return [meaning(item) for item in value]
    return round(value, 2) if isinstance(value, float) else value


def joined(text):
    choices = {}
    for event in events_in([text])[:-1]:
        for choice in event["choices"]:
            said, _ = choices.get(choice["index"], ("", None))
            more = choice.get("text") or choice.get("delta", {}).get("content") or ""
            choices[choice["index"]] = (said + more, choice.get("finish_reason"))
    return choices


def meaning_of(response):
    kind = response.headers.get("content-type", "")
    if "event-stream" in kind:
        return joined(response.text)
    return meaning(response.json()) if "json" in kind else response.text


def headers_of(response):
    ignored = OF_THE_SERVER | OF_THE_WORKERS_STREAMS
    return {name: value for name, value in response.headers.items() if name not in ignored}


@pytest.mark.parametrize(("route", "body"), REQUESTS, ids=[f"{n} {route}" for n, (route, _) in enumerate(REQUESTS)])
def test_both_paths_answer_as_vllm_does(servers, route, body):
    method = "POST" if body else "GET"
    theirs, ours = (client.request(method, route, json=body) for client in (servers.plain, servers.http))
    job = servers.queue.run({"route": route, "body": body})

    assert (ours.status_code, headers_of(ours)) == (theirs.status_code, headers_of(theirs))
    if theirs.is_success:
        (item,) = job["output"]
        assert meaning_of(ours) == meaning_of(theirs) == (joined(item) if isinstance(item, str) else meaning(item))
    else:
        assert json.loads(job["error"]) == ours.json()["error"]
        assert theirs.status_code == 404 or ours.json()["error"]["message"][:30] in theirs.text


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("OPTIONS", "/v1/completions", ORIGIN | PREFLIGHT | {"Authorization": ""}),
        ("OPTIONS", "/v1/responses", ORIGIN | PREFLIGHT | {"Authorization": ""}),
        ("OPTIONS", "/v1/completions", PREFLIGHT | {"Origin": "https://other.example"}),
        ("POST", "/v1/completions", ORIGIN),
        ("POST", "/llm/v1/completions", {"x-tenant": "acme", "x-api-key": "the tenant's own"}),
        ("POST", "/v1/completions", {"x-tenant": "banned"}),
        ("POST", "/v1/completions", {"x-tenant": "banned", "x-workers-own": "1"}),
        ("POST", "/own/route?a=b%20c", {}),
        ("GET", "/health", {}),
        ("GET", "/v1/responses/resp_unknown", {}),
        ("GET", "/docs", {}),
    ],
)
def test_headers_middleware_and_the_root_path(servers, method, path, headers):
    content = json.dumps(ASK, separators=(",", ":")) if method == "POST" else None
    headers = headers | {"Content-Type": "application/json"}
    theirs, ours = (
        each.request(method, path, content=content, headers=headers) for each in (servers.plain, servers.http)
    )

    assert (ours.status_code, headers_of(ours)) == (theirs.status_code, headers_of(theirs))
    assert path == "/docs" or meaning_of(ours) == meaning_of(theirs)


@pytest.mark.parametrize("client", ["plain", "http"])
def test_request_ids_load_metrics_keep_alive_and_the_store(servers, client):
    client = getattr(servers, client)
    named = client.post(
        "/v1/completions", json=ASK, headers={"X-Request-Id": "a", "endpoint-load-metrics-format": "TEXT"}
    )
    assert (named.json()["id"], named.headers["X-Request-Id"]) == ("cmpl-a", "a")
    assert "kv_cache_usage_perc" in named.headers["endpoint-load-metrics"]
    assert client.post("/v1/completions", json=ASK | {"request_id": "b"}).json()["id"] == "cmpl-b"

    slow = {"stream": True, "max_tokens": 1, "vllm_xargs": {"fault": "slow", "seconds": 2}}
    assert client.post("/v1/completions", json=ASK | slow).text.startswith(": keep-alive\n\n")

    stored = client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2, "background": True}).json()
    wait_until(lambda: client.get(f"/v1/responses/{stored['id']}").json()["output"])
    following = {"input": "More", "max_output_tokens": 2, "previous_response_id": stored["id"]}
    assert client.post("/v1/responses", json=following).status_code == 200


def test_the_intended_differences(servers):
    """docs/jobs.md lists them."""
    without_key = {"Authorization": ""}
    for path in ("/metrics", "/version"):
        assert [each.get(path, headers=without_key).status_code for each in (servers.plain, servers.http)] == [200, 401]
    assert [each.get("/v1/completions").status_code for each in (servers.plain, servers.http)] == [405, 404]
    assert servers.http.get("/health", headers={"x-tenant": "a"}).json() == {"status": "ok"}
    assert servers.http.post("/v1/completions", json=ASK | {"n": 0}).json()["error"]["type"] == "invalid_request_error"
    assert servers.http.post("/v1/completions", json=ASK, headers={"x-api-key": KEY}).headers["x-seen"] == "None None"


def test_a_stream_is_kept_alive_while_the_engine_starts(servers):
    assert servers.while_starting.startswith(": keep-alive\n\n")
    assert servers.while_starting.endswith("data: [DONE]\n\n")


def test_a_browser_can_read_the_workers_own_errors(servers):
    refusal = servers.http.post("/v1/completions", json=ASK | {"n": 1000}, headers=ORIGIN)
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (400, ORIGIN["Origin"])


def test_what_needs_one_worker_is_named_on_the_queue_and_what_is_off_names_its_switch(servers):
    assert "The routes of VLLM_ENABLE_RESPONSES_API_STORE stay shut" in servers.queue.worker.log
    assert "Ignoring ALLOWED_ORIGINS, ROOT_PATH" in servers.queue.worker.log
    assert "Ignoring" not in servers.worker.log
    assert "WORKER_MODE=http" in servers.queue.failure({"route": "/v1/responses/resp_1"})["fix"]
    assert "VLLM_SERVER_DEV_MODE" in servers.http.post("/sleep").json()["error"]["fix"]
    assert servers.http.post("/scale_elastic_ep", json={}).json()["error"]["code"] == "route_not_allowed"
    assert servers.http.get("/no/such/route").json()["error"]["code"] == "route_not_allowed"


def test_an_adapter_that_is_loaded_at_run_time_is_checked(servers, tmp_path):
    def load(name, value):
        prefix = "base_model.model.model.language_model.layers.0.self_attn.o_proj"
        tensors = {f"{prefix}.lora_A.weight": ("F32", [8, 64]), f"{prefix}.lora_B.weight": ("F32", [64, 8])}
        files = {"adapter_model.safetensors": safetensors(tensors, struct.pack("<3f", value, -0.2, 0.1))}
        files["adapter_config.json"] = b'{"r": 8, "lora_alpha": 64, "target_modules": ["o_proj"]}'
        folder = write_files(tmp_path / name, files)
        return servers.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})

    def logprobs(model):
        return servers.http.post("/v1/completions", json=ASK | {"model": model, "logprobs": 0}).json()["choices"]

    assert "NaN" in load("diverged", float("nan")).json()["error"]["message"]
    assert load("of-the-wrapper", 0.3).text.startswith("Success")
    assert logprobs("of-the-wrapper") != logprobs("m")


@pytest.mark.feature("guards")
def test_embeddings_that_are_not_finite_are_refused(servers):
    script = (
        "import base64, io, torch\n"
        "tensors = [torch.full((4, 64), value) for value in (0.5, float('nan'), 3e38)]\n"
        "for tensor in [*tensors, *(each.to(torch.float8_e4m3fn) for each in tensors[:2])]:\n"
        "    torch.save(tensor, saved := io.BytesIO())\n"
        "    print(base64.b64encode(saved.getvalue()).decode())"
    )
    tensors = subprocess.check_output([Installation.find(os.environ).python, "-c", script], text=True).split()
    bodies = [{"prompt_embeds": tensor, "max_tokens": 1} for tensor in tensors]

    statuses = [servers.http.post("/v1/completions", json=body).status_code for body in bodies]
    assert statuses == [200, 400, 400, servers.plain.post("/v1/completions", json=bodies[3]).status_code, 400]
    assert "The engine is down" not in servers.worker.log


def test_the_row_that_is_too_long_is_named_and_metadata_comes_back(servers):
    rows = [HELLO, [{"role": "user", "content": " word" * 600}], HELLO]
    batch = {"route": "/v1/chat/completions/batch", "body": {"messages": rows, "max_tokens": 1}}
    assert servers.queue.failure(batch)["details"] == {"index": 1}

    job = {"route": "/v1/completions", "body": ASK, "metadata": {"row": 7}}
    assert servers.queue.output(job)["metadata"] == {"row": 7}
    streamed = servers.queue.output(job | {"body": ASK | {"stream": True}})
    assert "metadata" in events_in([streamed])[0]["warnings"][0]


def test_no_text_reaches_the_log_through_vllms_errors(servers):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    broken_call = {"structured_outputs": {"choice": ['<tool_call>{"PRIVATE": 1 PRIVATE}</tool_call>']}, "tools": tools}
    servers.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 60} | broken_call)
    bad_name = {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "tool", "name": "PRIVATE"}}
    servers.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1} | bad_name)
    servers.http.post("/v1/completions", json=ASK | {"structured_outputs": {"grammar": "root ::= PRIVATE"}})
    servers.http.post("/v1/completions", json=ASK, headers={"X-Request-Id": "the-last"})

    servers.worker.wait_for_log("the-last")
    assert "Error in extracting tool call from response." in servers.worker.log
    assert "PRIVATE" not in servers.worker.log


def raw_request(body):
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: {KEY}\r\nContent-Length: {len(content)}\r\n\r\n"
    return (head + content).encode()


def test_callers_that_leave_at_once_or_stop_reading_hold_nothing(servers):
    completed = servers.worker.log.count(" completed: ")
    endless = ASK | {"max_tokens": 500, "ignore_eos": True}
    for _ in range(60):
        with socket.create_connection(("127.0.0.1", servers.port)) as connection:
            connection.sendall(raw_request(endless))
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", servers.port))
        stalled.sendall(raw_request(endless | {"stream": True, "n": 24, "logprobs": 20}))
        wait_until(lambda: stalled.recv(1, socket.MSG_PEEK))
        wait_until(lambda: servers.in_flight() == 0)

    assert servers.worker.log.count(" completed: ") == completed
