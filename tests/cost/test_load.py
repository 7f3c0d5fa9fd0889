"""Speed, and the choice of a pool for a load."""

import json

import pytest

from tests.support.models import LLAMA3_70B, LLAMA31_8B, QWEN3_30B_A3B, case_for
from tests.support.processes import cli
from vllm_worker.cost.alternatives import draft_head_hint
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.ranking import best_of, best_on, narrowings
from vllm_worker.cost.speed import Load, estimate_speed
from vllm_worker.fit.hardware import CARDS, POOLS, find_hardware, find_pool, pools_in_catalogue
from vllm_worker.fit.verdict import make_plan
from vllm_worker.units import GIB


@pytest.fixture
def speed(tmp_path):
    def speed(load, gpu="H100", count=1, config=LLAMA31_8B, size_gib=15, **env):
        case = case_for(tmp_path, config, size_gib, find_hardware(gpu, count), **env)
        return estimate_speed(case, make_plan(case), load)

    return speed


@pytest.fixture
def best(tmp_path):
    def best(load, config=LLAMA31_8B, size_gib=15, pools=POOLS):
        case = case_for(tmp_path, config, size_gib, POOLS[0].hardware())
        one = Offer(case, make_plan(case), POOLS[0], load)
        return best_of(best_on(narrowings(pool), one) for pool in pools)

    return best


@pytest.mark.parametrize("card", [card for card in CARDS if card.usable_gib > 20], ids=lambda card: card.name)
def test_no_step_is_quicker_than_reading_the_weights(speed, card):
    read_ms = 14 * GIB / card.rates.memory_gb_s / 1e6
    assert read_ms < speed(Load(), card.runpod_id).token_ms < 1.4 * read_ms + 2


def test_each_cause_moves_the_estimate_its_way(speed):
    one, many, long = Load(), Load(32), Load(8, 30_000)
    assert speed(one).token_ms < speed(many).token_ms
    assert speed(many).output_tokens_per_s > 10 * speed(one).output_tokens_per_s
    assert speed(long, KV_CACHE_DTYPE="fp8").token_ms < speed(long).token_ms
    assert speed(one, QUANTIZATION="fp8").token_ms < 0.75 * speed(one).token_ms
    assert speed(one).token_ms / 2 < speed(one, count=2).token_ms < speed(one).token_ms
    assert speed(long, "A100 PCIe", 2).first_token_ms > 1.3 * speed(long, "A100", 2).first_token_ms


def test_a_batch_touches_more_experts(speed):
    one, many = (speed(Load(n, 10, 100), config=QWEN3_30B_A3B, size_gib=57).token_ms for n in (1, 64))
    read_ms = 57 * GIB / 3350e6
    assert one < read_ms / 2 < read_ms < many


def test_users_beyond_the_cache_queue(speed):
    full, over = (speed(Load(users, 30_000), "4090") for users in (1, 5))
    assert (full.queue_ms, over.token_ms, over.output_tokens_per_s) == (0, full.token_ms, full.output_tokens_per_s)
    assert over.queue_ms == pytest.approx(4 * 500_000 / full.output_tokens_per_s)


@pytest.mark.parametrize("load", [Load(20, 32_000), Load(200), Load(8, least_tokens_per_s=100)])
def test_the_recommendation_serves_the_load_at_nearly_the_least_price(best, load):
    chosen, others = best(load), [best(load, pools=[pool]) for pool in POOLS]
    assert chosen.requests_held >= load.users
    assert 1000 / chosen.speed.token_ms >= load.least_tokens_per_s
    assert chosen.usd_per_hour <= 1.21 * min(other.usd_per_hour for other in others if other.serves)


def test_fewer_gpus_win_at_a_close_price(best):
    offer = best(
        Load(least_tokens_per_s=1),
        LLAMA3_70B,
        131.4,
        [find_pool("AMPERE_24"), find_pool("BLACKWELL_180"), find_pool("ADA_24")],
    )
    assert offer.name == "8 x AMPERE_24"
    assert best(Load(), LLAMA3_70B, 131.4, [find_pool("BLACKWELL_180"), find_pool("ADA_24")]).count == 1


def test_small_workers_and_excluded_cards_where_they_are_cheaper(best):
    assert best(Load(60, 2000, least_tokens_per_s=1), pools=[find_pool("AMPERE_48")]).workers == 1
    assert best(Load(400, 200, 100, 1), pools=[find_pool("AMPERE_48")]).name == "2 workers of 1 x AMPERE_48"
    fast = best(Load(least_tokens_per_s=30), pools=[find_pool("AMPERE_24")])
    assert fast.name == "1 x AMPERE_24 without L4, MIG 1g.24gb"


def test_a_draft_head_is_named_where_it_helps(best):
    with_head = LLAMA31_8B | {"num_nextn_predict_layers": 1, "model_type": "glm4_moe"}
    assert draft_head_hint(best(Load(), with_head | {"model_type": "minimax_m2"})) is None  # vLLM does not load it
    assert 'SPECULATIVE_CONFIG={"method":"mtp"' in draft_head_hint(best(Load(), with_head))
    assert "helps little" in draft_head_hint(best(Load(100), with_head, pools=[find_pool("H200")]))
    assert draft_head_hint(best(Load())) is None


def test_the_catalogue_names_pools_and_its_unknown_cards_are_excluded():
    ids = ("NVIDIA RTX PRO 4500 Blackwell", "NVIDIA Next")
    gpus = [{"id": each, "pool": "NEW_32", "price": {"serverless": 1.2}} for each in ids]
    pools = pools_in_catalogue([*gpus, {"id": "NVIDIA L4", "pool": None, "price": {}}])
    pool = find_pool("rtx pro 4500", pools)
    assert (len(pools), pool.id, pool.usd_per_hour(2), pool.excluded[0].runpod_id) == (1, "NEW_32", 2.4, ids[1])


def test_the_command_with_a_load_as_people_type_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA31_8B))
    typed = (str(tmp_path), "--users", " 20", "--input-tokens", "32K", "--output-tokens", "1,000")
    plan, text = json.loads(cli("fit", *typed, "--json").stdout), cli("fit", *typed).stdout
    speed = plan["speed"]
    assert (plan["load"]["input_tokens"], plan["load"]["output_tokens"]) == (32_768, 1000)
    assert speed["token_ms_range"][0] < speed["token_ms"] < speed["token_ms_range"][1]
    per_million = plan["usd_per_hour"] / 3600 / speed["output_tokens_per_s"] * 1e6
    assert speed["usd_per_million_output_tokens"] == pytest.approx(per_million, rel=0.01)
    patient = json.loads(cli("fit", *typed, "--min-tokens-per-s", "1", "--json").stdout)
    assert patient["alternatives"][0]["settings"] == {"KV_CACHE_DTYPE": "fp8"}
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert "would be refused" in cli("fit", str(tmp_path), "--input-tokens", "200k").stdout
    assert cli("fit", str(tmp_path), "--users", "0").returncode == 2
