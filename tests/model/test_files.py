"""Which files are fetched, and what happens when they arrive or lie damaged."""

import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.hub import COMMIT, Repo
from tests.support.models import TINY, repo_files, safetensors
from tests.support.processes import wait_until
from vllm_worker.failures import Failure
from vllm_worker.model import cache
from vllm_worker.model.download import Downloader
from vllm_worker.model.files import wanted_files

WEIGHTS = "model.safetensors"
LARGE = {WEIGHTS: safetensors({"w": ("BF16", [2**21])}, bytes(range(251)))}
NEEDED = """adapters/retrieval/adapter_config.json adapters/retrieval/adapter_model.safetensors colbert_linear.pt
2_Dense/pytorch_model.bin audio_tokenizer/model.safetensors mtp.safetensors next_years_format.xyz""".split()  # noqa: SIM905
REDUNDANT = """pytorch_model.bin model.fp32.safetensors 3_Dense/pytorch_model.bin onnx/model.onnx tf_model.h5 README.md
checkpoint-500/model.safetensors optimizer.pt runs/a/events.out.tfevents.1 mmproj-F16.gguf""".split()  # noqa: SIM905


@pytest.fixture
def fetch(find, cache):
    def fetch(**env):
        downloader, parts = Downloader([cache], 30), find(**env)
        downloader.check_space(parts.all)
        return downloader.folder_of(parts.model)

    return fetch


def indexed_repo(others):
    index = {"model.safetensors.index.json": json.dumps({"weight_map": {"w": WEIGHTS}}).encode()}
    return repo_files(**index, **{name: name.encode() for name in others})


def names_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def as_the_first_release_left_it(snapshot, without=()):
    shutil.rmtree(snapshot.parents[1] / "vllm-worker")
    for name in without:
        (snapshot / name).resolve().unlink()
        (snapshot / name).unlink()


def test_all_is_fetched_but_what_is_known_to_be_redundant(hub, fetch):
    kept = [*NEEDED, "3_Dense/model.safetensors"]
    hub.repos["org/model"] = Repo(indexed_repo(kept + REDUNDANT))
    assert names_in(fetch()) == set(indexed_repo(kept))


def test_a_gguf_model_gets_its_projector_and_no_other_quant():
    assert wanted_files(["a.gguf", "b.gguf", "mmproj.gguf"], ["a.gguf"]) == ["a.gguf", "mmproj.gguf"]


def test_a_tokenizer_in_a_format_of_its_own_will_do(hub, fetch):
    files = repo_files()
    files["tokenizer.jsonl"] = files.pop("tokenizer.json")
    hub.repos["org/model"] = Repo(files)
    assert "tokenizer.jsonl" in names_in(fetch())


def test_an_object_store_is_left_to_vllm(hub, find, cache):
    parts = find(MODEL_NAME="s3://bucket/model")
    assert Downloader([cache], 30).place_of(parts.model) == "s3://bucket/model"
    assert (parts.metadata.checkpoint.unknowns, hub.requests) == (("its files",), [])


def test_a_speculators_repo_brings_the_model_that_it_drafts_for(hub, find):
    config = {"speculators_config": {"verifier": {"name_or_path": "org/large"}}}
    draft = {"config.json": json.dumps(config).encode(), WEIGHTS: repo_files()[WEIGHTS]}
    hub.repos |= {"org/model": Repo(draft), "org/large": Repo(repo_files())}
    parts = find()
    assert (parts.model.source.label, parts.draft.source.label, parts.draft_leads) == ("org/large", "org/model", True)


def test_wrong_bytes_of_the_right_size_are_fetched_again(hub, fetch):
    hub.repos["org/model"], hub.mishaps = Repo(repo_files(**LARGE)), ["garble"] * 2
    with pytest.raises(Failure, match=r"download_failed: .*hash"):
        fetch()
    hub.mishaps = ["garble"]
    assert (fetch() / WEIGHTS).read_bytes() == LARGE[WEIGHTS]
    assert hub.mishaps == []


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", WEIGHTS])
@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("small_file_bytes", [0, 2**26])
def test_a_truncated_file_is_fetched_again(hub, fetch, monkeypatch, name, has_record, small_file_bytes):
    monkeypatch.setattr(cache, "SMALL_FILE_BYTES", small_file_bytes)
    hub.repos["org/model"] = Repo(files := repo_files())
    snapshot = fetch()
    if not has_record:
        as_the_first_release_left_it(snapshot)
    (snapshot / name).write_bytes(files[name][:-1])
    assert (fetch() / name).read_bytes() == files[name]


def test_a_copy_that_the_first_release_left_short_is_completed_at_its_own_commit(hub, fetch):
    hub.repos["org/model"] = repo = Repo(indexed_repo(NEEDED))
    as_the_first_release_left_it(fetch(), without=NEEDED)
    repo.revisions, hub.sent = (COMMIT,), []
    assert names_in(fetch()) == set(repo.files)
    assert hub.weight_bytes_sent(WEIGHTS) == 0


def test_a_whole_copy_of_the_first_release_needs_no_hub_and_asks_it_once(hub, fetch):
    hub.repos["org/model"] = Repo(repo_files())
    as_the_first_release_left_it(snapshot := fetch())
    hub.statuses, hub.requests = [503], []
    assert [fetch(MODEL_REVISION=COMMIT) for _ in range(4)] == [snapshot] * 4
    assert len(hub.requests) == 2


def test_a_dead_workers_partial_file_takes_no_room_and_a_live_ones_stays(hub, fetch, cache, monkeypatch):
    hub.repos["org/model"], hub.mishaps = Repo(repo_files(**LARGE)), ["stall"]
    code = f"from vllm_worker.model.hub import hub; hub.hf_hub_download('org/model', '{WEIGHTS}', cache_dir='{cache}')"
    with subprocess.Popen(["env", f"HF_ENDPOINT={hub.url}", sys.executable, "-c", code]) as worker:
        try:
            (partial,) = wait_until(lambda: [file for file in cache.rglob("*.incomplete") if file.stat().st_size])
            hub.repos["org/other"] = Repo(repo_files())
            fetch(MODEL_NAME="org/other")
            assert partial.exists()
        finally:
            worker.kill()

    def small_disk(path):
        free = len(LARGE[WEIGHTS]) + 2**17 - (partial.stat().st_size if partial.exists() else 0)
        return SimpleNamespace(total=2**30, free=free)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    assert (fetch() / WEIGHTS).read_bytes() == LARGE[WEIGHTS]
    assert not partial.exists()


def test_160_shards_stay_far_below_the_rate_limit(hub, find, fetch):
    tensors = {f"model-{n:05}-of-00160.safetensors": f"model.layers.{n - 1}.weight" for n in range(1, 161)}
    files = {file: safetensors({name: ("BF16", [50_000])}) for file, name in tensors.items()}
    index = json.dumps({"weight_map": {name: file for file, name in tensors.items()}}).encode()
    files |= repo_files(TINY | {"num_hidden_layers": 120}, **{"model.safetensors.index.json": index})
    hub.repos["org/model"] = Repo({name: content for name, content in files.items() if name != WEIGHTS})
    assert find().metadata.checkpoint.weights.float_values == pytest.approx(120 * 50_000, rel=0.01)
    assert len(hub.requests) < 25
    hub.requests.clear()
    fetch()
    assert len(hub.requests) <= 400


def test_the_rate_limits_reset_is_waited_for(hub, find):
    hub.repos["org/model"], hub.limited_until_s = Repo(repo_files()), time.monotonic() + 1
    assert find().model.weight_files == [WEIGHTS]
    assert hub.requests.count("/api/models/org/model") == 2


def test_weights_that_vllm_keeps_off_the_gpu_are_not_counted(hub, find):
    names = ("thinker.w", "talker.w", "token2wav.w", "layers.1.engram.embed.weight")
    hub.repos["org/model"] = Repo(repo_files(**{WEIGHTS: safetensors(dict.fromkeys(names, ("BF16", [100])))}))
    assert find().metadata.checkpoint.weights.float_values == 100
