import pytest

from vllm_worker.endpoint.full_smoke import flaw_of
from vllm_worker.fit.concurrency import jobs_at_once


@pytest.mark.parametrize(
    ("kv_tokens", "max_model_len", "max_num_seqs", "expected"),
    [(40_960, 8192, 256, 20), (40_960, 512, 256, 80), (10**7, 8192, 64, 64), (3000, 2048, 256, 4), (0, 512, 256, 30)],
)
def test_concurrency_follows_the_kv_cache(kv_tokens, max_model_len, max_num_seqs, expected):
    assert jobs_at_once(kv_tokens, max_model_len, max_num_seqs) == expected


@pytest.mark.parametrize(
    ("kept", "flaw"),
    [([0, 1, 2], None), ([0, 2], "has 2 of 3 tokens"), ([0, 1, 1, 2], "has 4 of 3 tokens"), ([0, 1], "does not end")],
)
def test_a_full_smoke_notices_a_hole_a_repeat_and_a_cut(kept, flaw):
    events = [{"choices": [{"token_ids": ids}]} for ids in ([1, 2], [3])] + [None]
    found = flaw_of([events[index] for index in kept], 3)
    assert (found and found[: len(flaw)]) == flaw
