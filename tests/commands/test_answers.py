"""`fit`'s answer can be deployed as it stands, and is one that a person would choose."""

import json

import pytest

from tests.support.hub import Repo
from tests.support.models import AWQ, LLAMA3_70B, LLAMA31_8B, repo_files, safetensors_header
from vllm_worker.cost import bill

LLAMA33_70B = LLAMA3_70B | {"max_position_embeddings": 131072}
CHAT = ("--users", "10", "--input-tokens", "4k", "--output-tokens", "300", "--min-tokens-per-s", "30")


@pytest.fixture
def fit(command):
    return lambda *words, **env: json.loads(command("fit", *words, "--json", **env).out)


def test_a_new_endpoint_has_its_parsers_and_one_context_that_each_card_holds(fit, thinker):
    plan = fit(thinker)
    env = plan["endpoint"]["env"]
    assert (env["TOOL_CALL_PARSER"], env["REASONING_PARSER"]) == ("auto", "auto")
    assert "REASONING_PARSER" not in plan["chosen"]  # as a bare worker has it
    pools = plan["endpoint"]["gpu"]["pools"]
    assert len(pools) == 3
    assert {fit(thinker, "--gpu", pool, **env)["verdict"] for pool in pools} == {"fits"}
    assert fit(thinker, "--gpu", pools[0], MAX_MODEL_LEN=str(int(env["MAX_MODEL_LEN"]) + 1024))["verdict"] == "tight"


def test_the_users_own_settings_stand(fit, thinker):
    own = {"MAX_MODEL_LEN": "4096", "REASONING_PARSER": "deepseek_r1", "ENABLE_AUTO_TOOL_CHOICE": "false"}
    env = fit(thinker, **own)["endpoint"]["env"]
    assert (env.items() >= own.items(), "TOOL_CALL_PARSER" in env) == (True, False)


def test_a_parser_whose_tokens_the_vocabulary_lacks_is_left_out(put, fit, thinker):
    put(thinker, "chat_template.jinja", "{# </think> #}<|im_start|>{% if add_generation_prompt %}<think>{% endif %}")
    assert fit(thinker)["endpoint"]["env"]["REASONING_PARSER"] == "auto"
    put(thinker, "tokenizer.json", '{"added_tokens": [], "model": {"vocab": {"a": 0}}}')
    assert "REASONING_PARSER" not in fit(thinker)["endpoint"]["env"]


@pytest.mark.parametrize("tokens", [12_000, 20_000, 39_000])
def test_the_context_holds_the_load(fit, thinker, tokens):
    assert int(fit(thinker, "--input-tokens", tokens)["endpoint"]["env"]["MAX_MODEL_LEN"]) >= tokens + 500


def test_with_no_load_stated_every_card_of_the_pool_will_do(fit, small):
    def on_the_cheapest(*flags):
        return fit(small, "--checkpoint-gib", "14", *flags)["pools"][0]

    assert (on_the_cheapest()["gpus"], on_the_cheapest()["excluded_cards"]) == (2, [])
    assert on_the_cheapest("--users", "2")["gpus"] == 1


def test_callers_do_not_wait_for_minutes_to_save_a_few_percent(put, fit, command, large):
    put(large, "config.json", json.dumps(LLAMA33_70B))
    load = (large, *CHAT, "--requests-per-day", "20000")
    chosen, hasty = fit(*load), fit(*load, "--idle-timeout", "5")
    assert chosen["month"]["share_waiting_for_a_start"] < 0.01 < hasty["month"]["share_waiting_for_a_start"]
    assert chosen["month"]["usd"] < 1.05 * hasty["month"]["usd"]
    assert 5 < chosen["endpoint"]["workers"]["idleTimeout"] <= 120
    said = command("fit", *load).said
    assert (f"A start takes about {chosen['start_s']} s" in said, "gateway gives up" in said) == (True, True)


def test_light_traffic_keeps_a_short_idle_time_unless_nobody_may_wait(fit, command, small):
    def workers(*flags):
        return fit(small, "--requests-per-day", *flags)["endpoint"]["workers"]

    assert workers("50") == {"min": 0, "max": 1, "idleTimeout": 5}
    assert workers("50", "--max-first-token-s", "5")["min"] == 1
    assert workers("5000", "--max-first-token-s", "5")["min"] == 0
    assert "longer than --max-first-token-s" in command("fit", small, "--max-first-token-s", "5").said
    assert "gateway" not in command("fit", small).said


def test_the_first_token_comes_within_its_limit(fit, small):
    load = (small, "--users", "4", "--input-tokens", "20k")
    assert (
        fit(*load, "--max-first-token-s", "2s")["speed"]["first_token_ms"]
        <= 2000
        < fit(*load)["speed"]["first_token_ms"]
    )


def test_the_plan_stays_within_max_workers(fit, command, small):
    load = (small, "--users", "200", "--input-tokens", "8k", "--min-tokens-per-s", "1")
    assert fit(*load)["workers"] > 2
    within = fit(*load, "--max-workers", "2")
    assert (within["workers"] <= 2, within["serves_load"]) == (True, True)
    assert "within --max-workers 1" in command("fit", small, "--users", "5000", "--max-workers", "1").said


def test_a_cached_prefix_counts_only_where_a_caller_returns_to_its_worker(fit, command, small):
    load = (small, "--gpu", "A40", "--input-tokens", "30k", "--requests-per-day", "20k")
    cached = (*load, "--cached-tokens", "29k")
    assert fit(*cached)["workers"] > 1
    assert fit(*cached)["speed"] == fit(*load)["speed"]
    assert fit(*cached, WORKER_MODE="http")["speed"]["first_token_ms"] < fit(*load)["speed"]["first_token_ms"] / 5
    assert "X-Runpod-Worker-Id" in command("fit", *cached, WORKER_MODE="http").said


def test_hours_per_day_sizes_for_those_hours_and_bills_them(fit, command, small):
    day, night = (
        fit(small, "--gpu", "A40", "--requests-per-day", "300k", *more) for more in ((), ("--hours-per-day", "8"))
    )
    assert night["workers"] == pytest.approx(3 * day["workers"], abs=2)
    assert night["month"]["usd"] == pytest.approx(night["usd_per_hour"] * bill.MONTH_H / 3, rel=0.02)
    assert "Add --requests-per-day" in command("fit", small, "--hours-per-day", "8").err


def test_an_embedder_is_sized_by_the_arithmetic_of_its_prefill(put, fit, command, small):
    """Each token costs two operations for each of 7 billion weights, and an A40 does 150 trillion a second."""
    put(small, "modules.json", "[]")
    load = (small, "--gpu", "A40", "--requests-per-day", "2000k", "--input-tokens", "4000")
    cards_at_their_peak = 2e6 * 4000 * 2 * 7e9 / 150e12 / bill.DAY_S
    plan = fit(*load)
    assert cards_at_their_peak < plan["workers"] < 1.5 * cards_at_their_peak
    assert plan["inputs_per_s_range"][0] < 2e6 / bill.DAY_S < plan["inputs_per_s"]
    assert plan["endpoint"]["workers"]["max"] == plan["workers"]
    assert "A day costs about" in command("fit", *load).said


@pytest.mark.parametrize("flags", [(), ("--gpu", "4090"), ("--requests-per-day", "5k", "--users", "20")])
def test_by_default_it_is_one_screen(hub, command, thinker, flags):
    hub.repos["org/model"] = hub.repos[thinker]
    text = command("fit", "org/model", *flags).out
    assert len(text.splitlines()) <= 36 < len(command("fit", "org/model", *flags, "--verbose").out.splitlines())
    assert all(
        words in text
        for words in ("Context:", "TOOL_CALL_PARSER=auto", "4090" if flags[:1] == ("--gpu",) else "Cards:")
    )


def test_a_slice_is_not_named_for_a_worker_of_several_gpus(command, thinker):
    cards, settings = command("fit", thinker, "--gpus", "2").said.split("In RunPod's console")
    assert ("MIG" in cards, "MIG" in settings) == (False, True)


def repo_of(config, dtype, values, base=None):
    header, size = safetensors_header({"model.weight": (dtype, [values])})
    files = repo_files(config, **{"model.safetensors": header})
    return Repo(files, sizes={"model.safetensors": len(header) + size}, quantizes=base)


@pytest.fixture
def copies(hub):
    hub.repos["org/big"] = repo_of(LLAMA33_70B, "BF16", 70_000_000_000)
    four_bit = LLAMA33_70B | {"quantization_config": AWQ["quantization_config"]}
    for name in ("stranger/big-AWQ", "RedHatAI/big-w4a16", "org/big-AWQ", "unsloth/big-GGUF"):
        hub.repos[name] = repo_of(four_bit, "I32", 9_000_000_000, "org/big")
    eight_bit = LLAMA33_70B | {"quantization_config": {"quant_method": "fp8"}}
    hub.repos["nvidia/big-FP8"] = repo_of(eight_bit, "F8_E4M3", 70_000_000_000, "org/big")
    hub.repos["Intel/big-broken"] = Repo({}, quantizes="org/big")


def test_copies_that_work_are_named_and_no_strangers(fit, command, copies):
    plan = fit("org/big", "--gpu", "A6000", MODEL_REVISION="main")
    assert [copy["settings"]["MODEL_NAME"] for copy in plan["copies"]] == ["org/big-AWQ", "RedHatAI/big-w4a16"]
    done = command("fit", "org/big", "--gpu", "A6000")
    assert (done.code, "MODEL_NAME=org/big-AWQ" in done.out) == (1, True)
    assert "MODEL_NAME=org/big-AWQ" in command("fit", "org/big").out  # as it is much cheaper


def test_with_no_answer_from_the_hub_it_says_what_a_worker_would(hub, command, copies):
    hub.searches = False
    said = command("fit", "org/big", "--gpu", "A6000").said
    assert ("a 4-bit (AWQ or GPTQ) checkpoint" in said, "big-AWQ" in said) == (True, False)


def test_the_hub_is_not_searched_where_no_copy_could_help(hub, command):
    hub.repos["org/tiny"] = Repo(repo_files(LLAMA31_8B))
    command("fit", "org/tiny")
    assert "/api/models" not in hub.requests


def test_text_only_is_offered_where_it_helps(put, fit, small):
    seeing = LLAMA31_8B | {"vision_config": {"hidden_size": 1152, "spatial_merge_size": 2}}
    put(small, "config.json", json.dumps(seeing))
    on_a_4090 = (small, "--gpu", "4090", "--checkpoint-gib", "17")
    assert {"LANGUAGE_MODEL_ONLY": "true"} in [other["settings"] for other in fit(*on_a_4090)["alternatives"]]
    assert not any("LANGUAGE" in str(other["settings"]) for other in fit(small, "--gpu", "H200")["alternatives"])
