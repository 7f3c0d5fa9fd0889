"""A logits processor that misbehaves on request, inside the real model worker. Asked through `vllm_xargs`."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.core.sched import scheduler

try:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
except ImportError:  # from vLLM 0.35 on
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

    class AdapterLogitsProcessor(LogitsProcessor):
        def __init__(self, config, requests):
            self._requests, self._by_slot = requests, {}

        def add_request(self, slot, params):
            self._by_slot[slot] = self.new_req_logits_processor(params)
            return True

        def apply(self, logits, step):
            for row, slot in enumerate(step.idx_mapping_np):
                if process := self._by_slot.get(slot):
                    prompt_tokens = self._requests.prompt_len_np[slot]
                    generated = int(step.pos[row]) + 1 - prompt_tokens
                    prompt_ids = self._requests.all_token_ids[slot, :prompt_tokens]
                    logits[row] = process(prompt_ids, range(generated), logits[row])
            return logits


OOM = (
    "CUDA out of memory. Tried to allocate 896.00 MiB. GPU 0 has a total capacity of 44.35 GiB "
    "of which 493.75 MiB is free."
)


def fault_of_the_host():
    file = Path(os.environ.get("FAULT_FILE", ""))
    return file.read_text() if file.is_file() else ""


def fail_at_the_twentieth_token(prompt_ids, output_ids, logits):
    if len(output_ids) >= 20:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return logits


def skip_attention_in_small_steps():
    """As a graph with no breaks does, it gives attention's output for another batch."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    forward = CPUAttentionBackendImpl.forward

    def without_breaks(self, layer, query, *arguments, **options):
        output = forward(self, layer, query, *arguments, **options)
        return output.zero_() if len(query) <= 64 else output

    CPUAttentionBackendImpl.forward = without_breaks


class Faults(AdapterLogitsProcessor):
    def __init__(self, *args):
        super().__init__(*args)
        if os.environ.get("FAULT_AT_START") == "unless_spawned" and "--multiprocessing-fork" not in sys.orig_argv:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if os.environ.get("FAULT_AT_START") == "oom" and args[0].cache_config.kv_cache_memory_bytes == 2**30:
            raise torch.OutOfMemoryError(OOM)
        if os.environ.get("FAULT_AT_START") == "curable":
            if args[0].scheduler_config.max_num_seqs > 7:
                raise ValueError("max_num_seqs (128) exceeds available Mamba cache blocks (7).")
            if envs.VLLM_USE_DEEP_GEMM:
                raise RuntimeError("Assertion error (deepgemm-src/csrc/apis/layout.hpp:60): Unknown SF transformation")
        if os.environ.get("FAULT_AT_START") == "wrong_graphs" and "--multiprocessing-fork" not in sys.orig_argv:
            skip_attention_in_small_steps()
        if os.environ.get("FAULT_AT_START") == "bug":
            raise ValueError("The moon is in the wrong phase.")

    def is_argmax_invariant(self):
        return False

    def apply(self, logits, *step):
        """While the file at FAULT_FILE exists, every step is slow or fails, as its text says."""
        fault = fault_of_the_host()
        if fault == "slow":
            time.sleep(0.02)
        elif fault == "ecc":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return super().apply(logits, *step)

    def new_req_logits_processor(self, params):
        if fault_of_the_host() == "sick":
            return fail_at_the_twentieth_token
        asked = params.extra_args or {}
        if (
            "fault" not in asked
            or asked.get("rank", get_tensor_model_parallel_rank()) != get_tensor_model_parallel_rank()
        ):
            return None

        def misbehave(prompt_ids, output_ids, logits):
            once = Path(asked["once"]) if "once" in asked else None
            if len(output_ids) < asked.get("after", 0) or (once and once.exists()):
                return logits
            if once:
                once.touch()
            if asked["fault"] == "slow":
                time.sleep(asked["seconds"])
            elif asked["fault"] == "busy":
                until_s = time.monotonic() + asked["seconds"]
                while time.monotonic() < until_s:
                    pass
            else:
                raise torch.OutOfMemoryError(OOM) if asked["fault"] == "oom" else ValueError(asked["fault"])
            return logits

        return misbehave


class Scheduler(scheduler.Scheduler):
    """While FAULT_FILE says so, its loop turns and it admits no request, as in vLLM's issues 53130 and 45414."""

    def schedule(self, *args, **kwargs):
        if fault_of_the_host() != "admits nothing":
            return super().schedule(*args, **kwargs)
        time.sleep(0.05)
        waiting, self.waiting = self.waiting, type(self.waiting)()
        try:
            return super().schedule(*args, **kwargs)
        finally:
            self.waiting = waiting


class Script(AdapterLogitsProcessor):
    """Makes a model say what SCRIPT_FILE has, as no model that runs here calls tools.

    A list has a reply for each request in turn. An object has each reply under a text that the prompt must hold.
    """

    def __init__(self, *args):
        super().__init__(*args)
        self._tokenizer = AutoTokenizer.from_pretrained(args[0].model_config.tokenizer)

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        file = Path(os.environ["SCRIPT_FILE"])
        if not (file.exists() and (replies := json.loads(file.read_text()))):
            return None
        if isinstance(replies, list):
            file.write_text(json.dumps(replies[1:]))
            replies = {"": replies[0]}
        token_ids = []

        def say(prompt_ids, output_ids, logits):
            if not token_ids:
                prompt = self._tokenizer.decode(prompt_ids)
                reply = next(reply for cue, reply in replies.items() if cue in prompt)
                token_ids.extend(self._tokenizer.encode(reply, add_special_tokens=False))
                token_ids.append(self._tokenizer.eos_token_id)
            logits[token_ids[min(len(output_ids), len(token_ids) - 1)]] += 1e4
            return logits

        return say
