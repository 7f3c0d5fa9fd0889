"""How many jobs a worker runs at once, where MAX_CONCURRENCY does not say. An endpoint scales by the same number."""

WITHOUT_A_CACHE = 30
_TYPICAL_REQUEST_TOKENS = 2048
_FEWEST = 4
_MOST = 128  # the SDK's heartbeat names every job in its URL, and servers often stop at 8 KB


def typical_requests_held(kv_tokens: int, max_model_len: int, max_num_seqs: int) -> int:
    return min(kv_tokens // min(max_model_len, _TYPICAL_REQUEST_TOKENS), max_num_seqs)


def jobs_at_once(kv_tokens: int, max_model_len: int, max_num_seqs: int) -> int:
    """`kv_tokens` is 0 for a model that writes no text."""
    if not (kv_tokens and max_model_len):
        return WITHOUT_A_CACHE
    return max(_FEWEST, min(typical_requests_held(kv_tokens, max_model_len, max_num_seqs), _MOST))
