import json
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import TINY, card, repo_files, safetensors, write_files
from tests.support.processes import wait_until
from tests.support.strategies import json_values
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.failures import Failure, Fault
from vllm_worker.fit import report
from vllm_worker.fit.advice import advised_plan
from vllm_worker.fit.case import Case
from vllm_worker.model import prefetch
from vllm_worker.model.parts import find_parts


def metadata_of(folder, files, **env):
    write_files(folder, {name: content for name, content in files.items() if content is not None})
    return find_parts(read_deployment({"MODEL_NAME": str(folder)} | env, WITHOUT_ENGINE)).metadata


def test_weights_come_from_the_headers_less_what_vllm_skips(tmp_path):
    tensors = {
        "model.embed_tokens.weight": ("F32", [1000, 64]),
        "model.layers.1.mlp.qweight": ("I32", [100]),
        "lm_head.weight": ("F32", [1000, 64]),  # tied
        "model.layers.2.mlp.weight": ("F32", [500]),  # for speculation only
    }
    files = repo_files(TINY | {"tie_word_embeddings": True}, **{"model.safetensors": safetensors(tensors)})
    weights = metadata_of(tmp_path, files).checkpoint.weights
    assert (weights.float_values, weights.packed_bytes) == (64_000, 400)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"model.safetensors": b"version https://git-lfs.example/spec/v1\n"}, "Git LFS pointer"),
        ({"model.safetensors": repo_files()["model.safetensors"][:-1]}, "cut short"),
        ({"model.safetensors": None}, "no weights"),
        ({"config.json": b"{,}"}, "not valid JSON"),
        ({"config.json": None}, "no config.json"),
        ({"tokenizer.json": None}, "Set TOKENIZER_NAME"),
    ],
)
def test_a_broken_checkpoint_is_named(tmp_path, files, words):
    with pytest.raises(Failure, match=words):
        metadata_of(tmp_path, repo_files(**files))


@pytest.mark.parametrize(
    ("stated", "sidecar", "method", "bits"),
    [
        ({"quant_method": "AWQ", "bits": 4}, {}, "awq", 4),
        ({"quant_method": "fp8"}, {}, "fp8", None),
        ({"quant_method": "mxfp4"}, {}, "mxfp4", 4),
        ({"load_in_4bit": True}, {}, "bitsandbytes", 4),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 8}}}},
            {},
            "compressed-tensors",
            8,
        ),
        (None, {"quantize_config.json": b'{"bits": 3}'}, "gptq", 3),
        (None, {"hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}'}, "modelopt_fp4", 4),
    ],
)
def test_quantization_is_read_from_the_checkpoint(tmp_path, stated, sidecar, method, bits):
    found = metadata_of(tmp_path, repo_files(TINY | {"quantization_config": stated}, **sidecar)).checkpoint.quantization
    assert (found.method, found.bits) == (method, bits)


def test_rope_scaling_lengthens_the_context_and_keeps_the_models_theta(tmp_path):
    files = repo_files(TINY | {"rope_theta": 1e6})
    checkpoint = metadata_of(tmp_path, files, ROPE_SCALING='{"rope_type": "yarn", "factor": 4.0}').checkpoint
    assert (checkpoint.context_limit, checkpoint.overrides["rope_parameters"]["rope_theta"]) == (8192, 1e6)


def test_prefetching_reads_only_weights_on_a_mount_that_fit_in_ram(tmp_path):
    mounted = tmp_path.parents[-1] / "proc/cpuinfo"
    assert prefetch.worth_prefetching([mounted], free_ram_bytes=2**30)
    assert not prefetch.worth_prefetching([mounted], free_ram_bytes=0)
    assert not prefetch.worth_prefetching([tmp_path.parents[-1]], free_ram_bytes=2**30)


KEYS = """text_config vision_config quantization_config quant_method config_groups weights num_bits bits quant_algo
layer_types sliding_window kv_lora_rank num_experts head_dim rope_scaling factor rope_type auto_map dtype multi_query
full_attention_interval num_kv_shared_layers spatial_merge_size hybrid_override_pattern""".split()  # noqa: SIM905
CONFIGS = st.dictionaries(
    st.sampled_from([*KEYS, *TINY]), json_values([*KEYS, *TINY], [1, 3, 0.5, 4096, "awq", "yarn", "mamba"])
)
HEADERS = json_values(["w", "dtype", "data_offsets", "__metadata__"], ["BF16", [0, 8]]).map(json.dumps).map(str.encode)


@given(CONFIGS, st.none() | st.binary(max_size=20) | HEADERS.map(lambda text: struct.pack("<Q", len(text)) + text))
def test_fuzz_any_metadata_gives_a_plan_or_a_failure(tmp_path, schema, changes, weights):
    files = repo_files(TINY | changes, **({} if weights is None else {"model.safetensors": weights}))
    try:
        case = Case(metadata_of(tmp_path, files), {}, card(24, count=2), schema.as_in_image())
    except Failure as failure:
        assert failure.fault is Fault.DEPLOYMENT
    else:
        plan = advised_plan(case)
        assert json.dumps(report.to_json(plan), allow_nan=False)
        assert (plan.verdict == "no_fit") == (plan.failure is not None)


def test_prefetching_keeps_to_its_window_in_load_order(tmp_path, monkeypatch):
    files, read, loaded = [tmp_path / f"model-{n}.safetensors" for n in (1, 2, 10)], [], [0]
    for file in files:
        file.touch()
        os.truncate(file, 2**25)
    monkeypatch.setattr(prefetch, "_read_range", lambda file, offset: read.append(file))
    pool = prefetch.prefetch(files[::-1], window_bytes=2**25, files_loaded=lambda: loaded[0])
    wait_until(lambda: len(read) == 2)
    loaded[0] = 2  # vLLM has overtaken it
    pool.shutdown()
    assert read == [files[0]] * 2 + [files[2]] * 2


def test_a_mount_that_keeps_no_pages_is_found_out(tmp_path, monkeypatch):
    kept, dropped = tmp_path / "kept", tmp_path / "dropped"
    kept.write_bytes(bytes(2**16))
    dropped.touch()
    os.truncate(dropped, 2**16)
    assert prefetch.stays_cached(kept)
    monkeypatch.setattr(os, "pread", lambda *_: b"")
    assert not prefetch.stays_cached(dropped)


def test_a_loader_that_the_user_chose_gets_no_reading_ahead():
    assert prefetch.suits({}) and prefetch.suits({"load_format": "safetensors"})
    assert not prefetch.suits({"load_format": "fastsafetensors"})
    assert not prefetch.suits({"safetensors_load_strategy": "eager"})
