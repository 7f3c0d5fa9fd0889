"""Start-ups that others have logged on real cards, with vLLM 0.30 and a share of 0.9."""

import pytest

from tests.support.caches import DEEPSEEK_V4_FLASH, GLM47_FLASH, KINDS, QWEN36
from tests.support.models import case_for
from vllm_worker.config.schema import shipped_schema
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.verdict import make_plan
from vllm_worker.units import GIB


@pytest.fixture
def plan(tmp_path):
    def plan(config, checkpoint_gib, card, gpus, context, **env):
        env |= {"GPU_MEMORY_UTILIZATION": "0.9", "MAX_MODEL_LEN": str(context)}
        return make_plan(case_for(tmp_path, config, checkpoint_gib, find_hardware(card, gpus), shipped_schema(), **env))

    return plan


def test_a_hybrid_model_keeps_two_states_for_a_request_and_one_without_a_prefix_cache(plan):
    config = QWEN36 | {"vision_config": {"hidden_size": 1152, "spatial_merge_size": 2}}
    usual = plan(config, 34.2, "H100", 1, 640)
    assert usual.kv_tokens == pytest.approx(147_108, rel=0.05)
    without = plan(config, 34.2, "H100", 1, 640, ENABLE_PREFIX_CACHING="false")
    assert without.kv_tokens == pytest.approx(usual.kv_tokens * 7 / 4, rel=0.01)


def test_a_compressed_cache_counts_its_compressors_and_shares_their_room_among_requests(plan):
    layout = plan(DEEPSEEK_V4_FLASH, 148.7, "H200", 4, 32768).budget.kv_layout
    assert layout.capacity_tokens(81.9 * GIB, 32768) == pytest.approx(422_168, rel=0.01)
    assert layout.requests_held(81.9 * GIB, 32768) > 10 * 422_168 / 32768


def test_latent_attention_needs_its_scratch_and_its_graphs(plan):
    assert plan(GLM47_FLASH, 55.87, "H100", 1, 640).budget.kv_bytes / GIB == pytest.approx(8.5, abs=0.7)


def test_sparse_attention_is_not_advised_on_cards_that_have_no_kernel_for_it(plan):
    assert [plan(KINDS["sparse"], 10, card, 1, 8192).verdict for card in ("A100", "H100")] == ["tight", "fits"]
