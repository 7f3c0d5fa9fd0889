"""Takes each case on standard input through vLLM's own set-up, as the first of its ranks would, and writes the result.

That covers the config, the layers with their kernels and back ends, the draft head and the KV cache's blocks. Tensors
are on the meta device, so that a case takes about a second. A model without state is cut to its first layers, unless
the case has `contexts`. For each of those, the result has the tokens that vLLM finds its cache to hold.
"""

import faulthandler
import json
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.fx.experimental import _config as shapes_config
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.engine import core
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

FIRST_LAYERS = 4
parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def join_a_world_of_one():
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.initialize_model_parallel()
    parallel_state._EP = parallel_state._EP or parallel_state._TP
    init_workspace_manager(torch.device("meta"))


def build(config, is_whole):
    parallel_state._TP.world_size = config.parallel_config.tensor_parallel_size
    rotary_embedding._ROPE_DICT.clear()

    def layers(count, *_):
        return 0, count if is_whole else min(count, FIRST_LAYERS)

    with (
        mock.patch("vllm.distributed.utils.get_pp_indices", layers),
        mock.patch.object(ExpertMapManager, "get_compressed_map_string", str),  # it reads tensors for the log
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        initialize_model(config)
        if config.speculative_config:
            draft = config.speculative_config.draft_model_config
            initialize_model(config, prefix="draft", model_config=draft)
    current_platform.update_block_size_for_backend(config)


def cache_of(config, kv_bytes):
    core.register_all_kvcache_specs(config)
    specs = get_kv_cache_spec(config)
    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    core.resolve_kv_cache_layout(config, [layouts], specs.values())
    return core.get_kv_cache_configs(config, [specs], [kv_bytes])[0]


def tokens_held(config, kv_bytes, context):
    config.model_config.max_model_len = context
    cache = core.generate_scheduler_kv_cache_config([cache_of(config, kv_bytes)])
    return get_kv_cache_capacity(config, cache)[0]


def set_up(case):
    try:
        args = parser.parse_args(case["arguments"])
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
        with set_current_vllm_config(config):
            has_state = config.model_config.is_hybrid
            build(config, is_whole=has_state or "contexts" in case)
            blocks = cache_of(config, case["kv_bytes"]).num_blocks if has_state else None
            tokens = [tokens_held(config, case["kv_bytes"], context) for context in case.get("contexts", ())]
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"error": f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {str(error)[:600]}"}
    return {"state_blocks": blocks, "sequences": config.scheduler_config.max_num_seqs, "tokens": tokens}


shapes_config.meta_nonzero_assume_all_nonzero = True  # experts that are spread over GPUs look themselves up in a map
join_a_world_of_one()
faulthandler.enable()
with Path(sys.argv[1]).open("w") as results:
    for case in json.load(sys.stdin):
        print(json.dumps(set_up(case)), file=results, flush=True)
