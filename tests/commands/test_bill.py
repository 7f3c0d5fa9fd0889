import json
import random

import pytest

from benchmarks import families
from tests.support.models import LLAMA31_8B, case_for, llama
from vllm_worker.cost import bill
from vllm_worker.fit.hardware import find_hardware

QWEN3_8B_GB = 16.4
QWEN3_32B = llama(64, 5120, 25600, 64, 8, 151936, 40960) | {"head_dim": 128}


def simulate(requests_per_s, request_s, idle_s, start_s, hits, requests=60_000):
    chance = random.Random(1)
    now_s = billed_s = ready_at_s = off_at_s = waited = 0
    is_a_full_start = False
    for _ in range(requests):
        now_s += chance.expovariate(requests_per_s)
        if now_s > off_at_s:
            is_a_full_start = chance.random() > hits
            ready_at_s = now_s + (start_s if is_a_full_start else 1)
            off_at_s = now_s
        waited += is_a_full_start and now_s < ready_at_s
        until_s = max(off_at_s, max(now_s, ready_at_s) + request_s + idle_s)
        billed_s += until_s - off_at_s
        off_at_s = until_s
    return billed_s / off_at_s, waited / requests


@pytest.mark.parametrize("per_day", [20, 500, 3000, 20_000])
@pytest.mark.parametrize(("idle_s", "hits"), [(5, 0.26), (5, 0.85), (120, 0)])
def test_the_formula_agrees_with_a_simulation(per_day, idle_s, hits):
    rate = per_day / bill.DAY_S
    assert bill.shares(rate, 10 + idle_s, 60, hits) == pytest.approx(simulate(rate, 10, idle_s, 60, hits), 0.06, 0.002)


def test_starts_lie_where_others_have_measured_theirs():
    """Qwen3-8B on RunPod: 38 s for an engine that compiles nothing, and 147 s for worker-vllm, which imports twice."""
    fast = bill.start_s(QWEN3_8B_GB, "hub", compiles=False)
    compiling = bill.start_s(QWEN3_8B_GB, "hub", compiles=True)
    assert 38 < fast < 38 * bill.START_RANGE_FACTOR
    assert compiling + 26 + 22 == pytest.approx(147, rel=0.1)  # its second import, and a download that comes after
    assert compiling - fast == pytest.approx(69.8 - 22.9, rel=0.1)  # an engine's set-up, with no cache and with one
    assert bill.start_s(QWEN3_8B_GB, "volume", compiles=True) == pytest.approx(70, rel=0.1)


def test_an_active_worker_costs_the_whole_month_at_its_lower_price_and_a_volume_its_size():
    deployed = bill.Deployed(1, 1.0, 10, 95, compiles=False)
    active = bill.month(bill.Traffic(10), bill.Scaling(active_workers=1, source="volume"), deployed)
    assert (active.usd, active.usd_range, active.share_waiting_for_a_start) == (445, (445, 737), 0)


def test_fit_ranks_by_the_bill_and_shows_the_choices(command, small):
    plan = json.loads(command("fit", small, "--requests-per-day", "1,000", "--json").out)
    month = plan["month"]
    assert month.keys() == {"usd", "usd_range", "start_s", "share_waiting_for_a_start"}
    assert month["usd_range"][0] < month["usd"] < month["usd_range"][1] < 730 * plan["usd_per_hour"]
    assert month["usd"] <= 1.1 * min(pool["month"]["usd"] for pool in plan["pools"] if pool["serves_load"])
    asked, *others = plan["months"]
    longer = [each for each in others if each["idle_timeout_s"] > 5]
    assert all(each["usd"] > asked["usd"] for each in longer)
    assert all(each["share_waiting_for_a_start"] < asked["share_waiting_for_a_start"] for each in longer)
    assert {each["source"] for each in others} == {"hub", "cached", "volume"}
    assert "month" not in json.loads(command("fit", small, "--json").out)


def test_heavy_traffic_gets_the_workers_that_keep_up(command, small):
    plan = json.loads(command("fit", small, "--requests-per-day", "2000k", "--json").out)
    assert plan["speed"]["output_tokens_per_s"] >= 2e6 * 500 / bill.DAY_S
    assert plan["month"]["usd"] == pytest.approx(730 * plan["usd_per_hour"], rel=0.01)


@pytest.mark.parametrize(
    "flags", [(), ("--gpu", "4090"), ("--requests-per-day", "5k"), ("--users", "300", "--input-tokens", "100k")]
)
def test_it_fits_80_columns_and_breaks_no_cell(command, small, flags):
    text = command("fit", small, *flags, "--verbose").out
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert "START_MODE=" in text
    if "--gpu" not in flags:
        table = text.split("─\n")[1].split("\n\n")[0].splitlines()
        assert len(table) == 13


def test_with_no_floor_a_person_can_read_along(put, command, small):
    put(small, "config.json", json.dumps(QWEN3_32B))
    load = ("fit", small, "--users", "20", "--input-tokens", "8k")
    plan, patient = (json.loads(command(*load, *more, "--json").out) for more in ((), ("--min-tokens-per-s", "1")))
    assert 1000 / plan["speed"]["token_ms"] > 14.5 > 1000 / patient["speed"]["token_ms"]
    assert plan["speed"]["first_token_ms"] <= 10_000
    assert plan["usd_per_hour"] > patient["usd_per_hour"]
    assert "If kept busy, $" in command("fit", small, "--users", "8", "--verbose").said


def test_a_cached_prefix_is_not_computed_again(command, small):
    load = ("fit", small, "--gpu", "A40", "--input-tokens", "30k", "--json")
    cold, warm = (json.loads(command(*load, "--cached-tokens", tokens).out)["speed"] for tokens in ("0", "29k"))
    assert warm["first_token_ms"] < cold["first_token_ms"] / 10
    assert warm["token_ms"] == cold["token_ms"]
    assert "--input-tokens" in command("fit", small, "--cached-tokens", "5k").err


@pytest.mark.parametrize(
    "files",
    [
        {"modules.json": []},
        {"config.json": LLAMA31_8B | {"architectures": ["LlamaForSequenceClassification"]}},
        {"config.json": LLAMA31_8B | {"architectures": ["WhisperForConditionalGeneration"]}},
    ],
)
def test_a_model_that_writes_no_text_gets_no_such_figures(put, command, small, files):
    for name, content in files.items():
        put(small, name, json.dumps(content))
    plan = json.loads(command("fit", small, "--requests-per-day", "100", "--json").out)
    assert (plan["speed"], plan["month"]["usd"] > 0) == (None, True)
    text = command("fit", small).out
    assert ("tokens/s" in text, " - " in text) == (False, False)


def test_one_worker_gets_no_needless_cap(command, small):
    def cap(*flags):
        body = json.loads(command("deploy", small, "--image", "a", "--gpu", "A40", *flags, "--dry-run").out)
        return body["workers"]["max"], body["env"].get("MAX_CONCURRENCY")

    assert cap("--users", "5") == (1, None)
    assert cap("--users", "140", "--input-tokens", "50", "--output-tokens", "50") == (1, "140")


def test_an_active_worker_compiles_and_its_endpoint_says_so(command, small):
    def start_of(*flags):
        mode = json.loads(command("fit", small, "--gpu", "A40", *flags, "--json").out)["start_mode"]["mode"]
        sent = command("deploy", small, "--gpu", "A40", "--image", "example/worker:v0.3.0", *flags, "--dry-run").out
        return mode, json.loads(sent)["env"].get("START_MODE")

    assert start_of() == ("fast", None)
    assert start_of("--min-workers", "1") == ("throughput", "throughput")


def test_a_start_counts_the_warm_up_of_the_models_family(tmp_path):
    """On plain vLLM, others saw 507 s for Qwen3.6-35B-A3B on an H100, and 81 s for Qwen3-8B on a 4090."""

    def start_s(family, card, model_gb):
        case = case_for(tmp_path, family.config(40), 1, find_hardware(card, 1))
        return bill.start_s(model_gb, "hub", compiles=True, warm_up_s=bill.warm_up_s(case))

    assert 507 / bill.START_RANGE_FACTOR < start_s(families.QWEN35_EXPERTS, "H100", 70) < 507
    assert 81 < start_s(families.QWEN3, "4090", QWEN3_8B_GB) < 81 * bill.START_RANGE_FACTOR
    assert (
        start_s(families.QWEN3, "L40S", 18)
        < start_s(families.QWEN35, "L40S", 18)
        < start_s(families.QWEN35, "H100", 18)
    )
