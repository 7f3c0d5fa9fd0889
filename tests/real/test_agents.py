"""Parsers chosen from the model's files, and adapters on request, on real vLLM through the queue and over HTTP."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.endpoint import completion, deployed, events_in, failure_of, in_thread, over_http, serving, text_in
from tests.support.hub import Hub, Repo
from tests.support.manual import guide, run_example
from tests.support.models import adapter, write_files
from tests.support.processes import WITH_FAULTS, cli, wait_until

TEMPLATE = """{% if tools %}Call these as <tool_call>{"name": ..., "arguments": ...}</tool_call>: {{ tools | tojson }}
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}
<|im_start|>assistant {% if enable_thinking is false %}<think></think>{% endif %}"""
CALL = '<think>I should look.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def world(varied, tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("agents"), Hub()
    model = shutil.copytree(varied["MODEL_NAME"], folder / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token, text in zip(tokenizer["added_tokens"][-2:], ("<think>", "</think>"), strict=True):
        tokenizer["model"]["vocab"][text] = tokenizer["model"]["vocab"].pop(token["content"])
        token |= {"content": text, "special": False}
    config = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    files = {name: (model / name).read_bytes() for name in ("config.json", "model.safetensors")}
    files |= {"tokenizer.json": json.dumps(tokenizer).encode(), "tokenizer_config.json": json.dumps(config).encode()}
    hub.repos = {"org/base": Repo(files), "acme/support-bot": Repo(adapter()), "other/tuned": Repo(adapter())}
    with in_thread(serving(hub.handle)) as hub.url:
        hub.folder, hub.script = folder, folder / "script.json"
        hub.env = WITH_FAULTS | {
            "MODEL_NAME": "org/base",
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(folder / "cache"),
            "REASONING_PARSER": "auto",
            "LOGITS_PROCESSORS": "faults:Faults,faults:Script",
            "SCRIPT_FILE": str(hub.script),
            "LORA_SOURCES": f"acme, {folder}/adapters",
            "MAX_LORAS": "2",
            "MAX_CPU_LORAS": "2",
            "MAX_CONCURRENCY": "2",
            "LORA_RECHECK_INTERVAL": "0.001",
            "LORA_WAIT_TIMEOUT": "10",
        }
        yield hub


@pytest.fixture(scope="module")
def endpoint(world):
    with deployed(world.env) as endpoint:
        yield endpoint


def assert_calls_a_tool(client, world):
    world.script.write_text(json.dumps([CALL] * 2))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    ask = {"model": "org/base", "messages": [{"role": "user", "content": "Is it warm?"}], "tools": tools}
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.chat.completions.create(**ask)):
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
        assert reply.choices[0].message.reasoning == "I should look."


def test_tools_and_reasoning_from_the_models_name_alone(endpoint, world):
    assert_calls_a_tool(endpoint.openai, world)
    assert "REASONING_PARSER=qwen3 TOOL_CALL_PARSER=hermes" in endpoint.worker.log


def test_the_guides(endpoint, world):
    world.script.write_text(json.dumps([CALL, "<think></think>It is 21 degrees in Paris."]))
    assert run_example(guide("agent")[0], endpoint.url).splitlines()[-1] == "It is 21 degrees in Paris."
    assert run_example(guide("fine-tunes")[1], endpoint.url).startswith("acme/support-bot ")


def test_the_guide_to_a_file_of_prompts_reports_a_row_that_was_still_thinking(endpoint, world, tmp_path):
    world.script.write_text(json.dumps(["<think>" + "Let me see. " * 9]))
    (tmp_path / "prompts.jsonl").write_text('{"id": "a1", "prompt": "Hi"}')
    text = guide("prompts-file")[0].replace("MAX_TOKENS = 2000", "MAX_TOKENS = 4")
    assert "a1 was still thinking" in run_example(text, endpoint.url, cwd=tmp_path)
    assert (tmp_path / "answers.jsonl").read_text() == ""


def test_smoke_tries_a_tool(endpoint):
    done = cli("smoke", endpoint.url, "--key", "unused")
    assert done.returncode == 0
    assert re.search("^ok .*tool", done.stdout, re.MULTILINE)


def text_of(endpoint, model):
    return endpoint.output(completion(model=model))["choices"][0]["text"]


def test_an_adapter_is_fetched_once_however_many_ask(endpoint, world):
    world.repos["acme/new"], world.sent = Repo(adapter(2) | {"adapter_model.bin": b"a pickle"}), []
    with ThreadPoolExecutor(4) as callers:
        (text,) = set(callers.map(lambda _: text_of(endpoint, "acme/new"), range(4)))
    assert text != text_of(endpoint, "org/base")
    assert endpoint.worker.log.count("Fetched the adapter 'acme/new'") == 1
    assert "adapter_model.bin" not in [name for name, _, _ in world.sent]


def test_jobs_that_wait_for_an_adapter_hold_no_slot_and_fail_as_retryable(endpoint, world):
    world.repos["acme/slow"], world.mishaps = Repo(adapter(3)), ["stall"]
    job_ids = [endpoint.submit(completion(model="acme/slow")) for _ in range(3)]
    wait_until(lambda: not world.mishaps)

    assert text_of(endpoint, "org/base")
    assert {endpoint.status(job_id)["status"] for job_id in job_ids} == {"IN_PROGRESS"}
    write_files(world.folder / "adapters/mended", adapter(module="mlp.third_eye"))
    assert "expected target modules" in endpoint.failure(completion(model="mended"))["message"]

    assert all(failure_of(endpoint.wait(job_id))["retryable"] for job_id in job_ids)
    write_files(world.folder / "adapters/mended", adapter())
    wait_until(lambda: endpoint.run(completion(model="mended"))["status"] == "COMPLETED")


def test_adapters_are_evicted_and_come_back(endpoint, world):
    names = [f"team/{number}" for number in range(4)]
    for number, name in enumerate(names):
        write_files(world.folder / "adapters" / name, adapter(number - 1.5))
    first = [text_of(endpoint, name) for name in names]
    assert [model.id for model in endpoint.openai.models.list()] == ["org/base"]
    assert [text_of(endpoint, name) for name in names] == first
    assert "team/" not in endpoint.output({"route": "/metrics"})
    assert endpoint.worker.log.count("Fetched the adapter 'team/") == 4


def test_an_adapter_that_is_changed_or_removed_is_noticed(endpoint, world):
    folder = write_files(world.folder / "adapters/changing", adapter(1))
    before = text_of(endpoint, "changing")

    write_files(folder, adapter(-2))
    assert text_of(endpoint, "changing") != before

    write_files(world.folder / "adapters/foreign", adapter(base_model_name_or_path="org/another"))
    assert "trained on 'org/another'" in endpoint.failure(completion(model="foreign"))["message"]

    shutil.rmtree(folder)
    assert endpoint.failure(completion(model="changing"))["status"] == 404


@pytest.mark.feature("resume")
def test_a_stream_keeps_its_adapter_through_a_crash(endpoint, tmp_path):
    job = completion(model="acme/support-bot", max_tokens=40, ignore_eos=True)
    expected = endpoint.output(job)["choices"][0]["text"]
    job["openai_input"] |= {"stream": True, "vllm_xargs": {"fault": "bug", "after": 30, "once": str(tmp_path / "once")}}
    assert text_in(events_in(endpoint.chunks(endpoint.submit(job)))) == expected
    assert "Ready again" in endpoint.worker.log


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (adapter(float("nan")), "NaN"),
        (adapter(module="attention.o_proj"), "has no module"),
        (adapter(rank=128), "its rank is 128, and MAX_LORA_RANK is 64"),
        (adapter(width=32), "another size"),
        (adapter(modules_to_save=["lm_head"]), "modules_to_save"),
        (adapter(module="mlp.third_eye"), "expected target modules"),
        (adapter() | {WEIGHTS: b"junk"}, "not a safetensors file"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b"a pickle"}, "only safetensors"),
    ],
)
def test_an_adapter_that_cannot_be_served_fails_only_its_request(endpoint, world, files, reason):
    world.repos[name := f"acme/bad-{len(world.repos)}"] = Repo(files)
    downs = endpoint.worker.log.count("The engine is down")
    failure = endpoint.failure(completion(model=name))
    assert (failure["code"], failure["param"]) == ("invalid_request", "model")
    assert reason in failure["message"]
    assert text_of(endpoint, "org/base")
    assert endpoint.worker.log.count("The engine is down") == downs


def test_nothing_outside_the_sources_can_be_named(endpoint, world):
    outside = write_files(world.folder / "outside", adapter())
    (world.folder / "adapters").mkdir(exist_ok=True)
    (world.folder / "adapters/link").symlink_to(outside)
    world.requests.clear()
    for name in ("other/tuned", "../outside", str(outside), "link", "acme/../other/tuned"):
        assert endpoint.failure(completion(model=name))["status"] == 404
    assert world.requests == []


@pytest.mark.thorough
def test_both_over_http_beside_vllms_own_resolver(world):
    write_files(world.folder / "resolved/ordinary", adapter(peft_type="LORA"))
    resolver = {"VLLM_PLUGINS": "lora_filesystem_resolver", "VLLM_LORA_RESOLVER_CACHE_DIR": f"{world.folder}/resolved"}
    with over_http(world.env | resolver) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        assert_calls_a_tool(client, world)
        for name in ("acme/support-bot", "ordinary"):
            assert client.completions.create(model=name, prompt="Hi", max_tokens=1).model == name
