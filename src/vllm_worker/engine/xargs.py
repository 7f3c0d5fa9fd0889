"""Names by which the worker and `child/` speak beside vLLM's own API."""

PREFIX = "vllm_worker_"  # callers may not use it in `vllm_xargs`
RESUME_TOKEN_IDS = f"{PREFIX}resume_token_ids"  # in `extra_args`: the end of the prompt that is really the reply so far
MAX_PROMPTS_VARIABLE = "WORKER_MAX_PROMPTS"
MODEL_NAME_VARIABLE = "WORKER_MODEL_NAME"

# A stream's body is preceded by an envelope, a JSON object whose length is in this header.
ENVELOPE_HEADER = "x-envelope-bytes"
PACE_S = f"{PREFIX}pace_s"
MAY_JOIN = f"{PREFIX}may_join"  # its outputs, as no parser needs them one by one
TAPE = f"{PREFIX}tape"  # also the name of the events that bring new entries back
CANNOT_RESUME = f"{PREFIX}cannot_resume"
DIVERGED = f"{PREFIX}diverged"
PROMPT_TOKENS = "prompt_tokens"

NOTICE_HEADER = "x-notice"  # see child/notice.py
