"""Finding and downloading, with the real Hub client."""

import errno
import hashlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from filelock import FileLock
from huggingface_hub import constants

from tests.support.hub import COMMIT, Hub, Repo
from tests.support.models import adapter, repo_files, safetensors
from vllm_worker.failures import Failure
from vllm_worker.model import unfinished
from vllm_worker.model.download import Downloader
from vllm_worker.supervision.blame import Whose, of_a_failed_start

WEIGHTS = "model.safetensors"
LARGE = {WEIGHTS: safetensors({"w": ("BF16", [2**21])}, bytes(range(251)))}


def failure_of(call, **env):
    with pytest.raises(Failure) as raised:
        call(**env)
    return raised.value


@pytest.fixture
def fetch(find, cache):
    return lambda **env: Downloader([cache], 30).folder_of(find(**env).model)


@pytest.mark.parametrize(
    ("repo", "env", "code", "words"),
    [
        ({}, {"MODEL_NAME": "org/typo"}, "model_not_found", "spelling of MODEL_NAME"),
        ({}, {"MODEL_NAME": "org/typo", "HF_TOKEN": Hub.token}, "model_not_found", "spelling of MODEL_NAME"),
        ({"private": True}, {}, "model_not_found", "private repo, set HF_TOKEN"),
        ({"gated": True}, {}, "model_gated", "HF_TOKEN is not set"),
        ({"gated": True}, {"HF_TOKEN": "hf_other"}, "model_gated", "does not give access"),
        ({}, {"MODEL_REVISION": "nope"}, "revision_not_found", "Set MODEL_REVISION"),
        ({}, {"TOKENIZER_REVISION": "nope"}, "revision_not_found", "Set TOKENIZER_REVISION"),
        ({}, {"TOKENIZER_NAME": "org/typo"}, "model_not_found", "spelling of TOKENIZER_NAME"),
        ({}, {"LORA_MODULES": "a=org/typo"}, "model_not_found", "spelling of LORA_MODULES"),
        ({}, {"LORA_MODULES": "a=org/model"}, "invalid_config", "PEFT adapters"),
        ({}, {"HF_HUB_OFFLINE": "1"}, "model_not_found", "HF_HUB_OFFLINE is set"),
        ({}, {"MODEL_NAME": "/workspace/model"}, "model_not_found", "/runpod-volume"),
    ],
)
def test_faults_of_the_name_are_told_apart(hub, find, repo, env, code, words):
    hub.repos["org/model"] = Repo(repo_files(), **repo)
    failure = failure_of(find, **env)
    assert (failure.code, failure.retryable) == (code, False)
    assert words in str(failure)


def test_a_mirror_need_not_serve_the_results_of_training_that_it_lists(hub, fetch):
    hub.repos["org/model"] = Repo({"all_results.json": b"{}"} | repo_files(), withheld=("all_results.json",))
    assert (fetch() / WEIGHTS).exists()


@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_an_outage_is_retried_and_never_reported_as_not_found(hub, find, status):
    hub.repos["org/model"] = Repo(repo_files())
    hub.statuses = [status] * 2
    assert find().model.weight_files == [WEIGHTS]
    hub.statuses = [status] * 100
    failure = failure_of(find)
    assert (failure.code, failure.retryable, failure.details) == ("download_failed", True, {"cause": f"HTTP {status}"})


def test_only_one_weight_format_is_fetched(hub, fetch):
    others = ("pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth", "model.gguf", "README.md")
    hub.repos["org/model"] = Repo(repo_files(**dict.fromkeys(others, b"x")))
    assert {file.name for file in fetch().iterdir()} == {"config.json", "tokenizer.json", WEIGHTS}


def test_a_tokenizer_and_an_adapter_come_from_their_own_repos(hub, find, cache):
    files = adapter(rank=64, base_model_name_or_path="org/model")
    hub.repos |= {
        "org/model": Repo(repo_files(), revisions=("v1", COMMIT)),
        "org/tokenizer": Repo(repo_files()),
        "org/adapter": Repo(files),
    }
    parts = find(MODEL_REVISION="v1", TOKENIZER_NAME="org/tokenizer", LORA_MODULES="a=org/adapter")
    _, tokenizer, lora = ({file.name for file in Downloader([cache], 30).folder_of(p).iterdir()} for p in parts.all)
    assert (tokenizer, lora) == ({"config.json", "tokenizer.json"}, set(files))
    assert parts.metadata.adapter_ranks == (("a", 64),)


def test_an_adapter_that_vllm_cannot_load_is_refused_before_the_download(hub, find):
    adapter = {"adapter_config.json": b'{"modules_to_save": ["lm_head"]}', "adapter_model.safetensors": b"a"}
    hub.repos |= {"org/model": Repo(repo_files()), "org/adapter": Repo(adapter)}
    assert re.match("invalid_config: .*modules_to_save", str(failure_of(find, LORA_MODULES="a=org/adapter")))


@pytest.mark.parametrize("mishap", ["cut", "stall"])
def test_a_download_resumes(hub, fetch, monkeypatch, mishap):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.repos["org/model"], hub.mishaps = Repo(repo_files(**LARGE)), [mishap]
    assert (fetch() / WEIGHTS).read_bytes() == LARGE[WEIGHTS]
    assert hub.mishaps == []
    assert hub.weight_bytes_sent(WEIGHTS) < 1.25 * len(LARGE[WEIGHTS])


def test_a_download_that_stands_still_names_its_phase(hub, find, cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 3)
    hub.repos["org/model"], hub.mishaps = Repo(repo_files(**LARGE)), ["stall"]
    failure = failure_of(lambda: Downloader([cache], 1).folder_of(find().model))
    assert (failure.code, failure.details) == ("startup_timeout", {"phase": "download"})
    assert (Downloader([cache], 30).folder_of(find().model) / WEIGHTS).read_bytes() == LARGE[WEIGHTS]


def test_workers_that_share_a_volume_download_once(hub, fetch):
    hub.repos["org/model"] = Repo(repo_files(**LARGE))
    with ThreadPoolExecutor(4) as workers:
        (folder,) = set(workers.map(lambda _: fetch(), range(4)))
    assert (folder / WEIGHTS).read_bytes() == LARGE[WEIGHTS]
    assert hub.weight_bytes_sent(WEIGHTS) <= len(LARGE[WEIGHTS])


def test_a_complete_copy_needs_no_network_and_no_token_even_in_lower_case(hub, fetch, cache):
    hub.repos["Org/Model"] = Repo(repo_files(), gated=True)
    fetch(MODEL_NAME="Org/Model", HF_TOKEN=hub.token)
    (cache / "models--Org--Model").rename(cache / "models--org--model")
    hub.requests.clear()
    snapshot = cache / "models--org--model/snapshots" / COMMIT
    assert [fetch(MODEL_NAME="Org/Model", MODEL_REVISION=pin) for pin in (COMMIT, COMMIT[:7])] == [snapshot] * 2
    assert hub.requests == []
    hub.statuses = [503, 503]  # a branch may have moved, so the Hub is asked once
    assert [fetch(MODEL_NAME="Org/Model", MODEL_REVISION=pin) for pin in ("", "main")] == [snapshot] * 2
    assert len(hub.requests) == 2


def test_a_copy_of_another_revision_is_never_served(hub, fetch):
    hub.repos["org/model"] = Repo(repo_files())
    fetch()
    assert failure_of(fetch, MODEL_REVISION="d" * 40).code == "revision_not_found"


def test_a_copy_that_lacks_a_shard_is_completed(hub, fetch):
    files = repo_files()
    shards = dict.fromkeys((f"model-0000{n}-of-00002.safetensors" for n in (1, 2)), files.pop(WEIGHTS))
    hub.repos["org/model"] = Repo(files | shards)
    (fetch() / "model-00002-of-00002.safetensors").unlink()
    assert (fetch() / "model-00002-of-00002.safetensors").exists()


def test_a_download_larger_than_the_disk_is_refused_first(hub, find, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**30, free=2**20))
    hub.repos["org/model"] = Repo(repo_files(**LARGE))
    assert failure_of(lambda: Downloader([cache], 30).check_space(find().all)).code == "disk_full"
    assert hub.weight_bytes_sent(WEIGHTS) == 0


def test_one_gguf_file_is_chosen_or_the_choices_are_listed(hub, find):
    names = ["m-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf"]
    hub.repos |= {"org/model": Repo(dict.fromkeys(names, b"GGUF")), "org/base": Repo(repo_files())}
    assert failure_of(find).details == {"choices": ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]}
    assert "Set TOKENIZER_NAME" in failure_of(find, GGUF_FILE="q4_k_m").fix
    assert find(GGUF_FILE="q4_k_m", TOKENIZER_NAME="org/base").model.weight_files == names[:1]
    assert find(GGUF_FILE="Q8_0", TOKENIZER_NAME="org/base").model.weight_files == names[1:3]


def test_a_downloader_that_was_frozen_with_the_lock_is_passed_and_its_file_is_swept(hub, fetch, cache, monkeypatch):
    monkeypatch.setattr(unfinished, "FROZEN_AFTER_S", 0.2)
    hub.repos["org/model"] = Repo(repo_files(**LARGE))
    blob = hashlib.sha256(LARGE[WEIGHTS]).hexdigest()
    partial = cache / f"models--org--model/blobs/{blob}.frozen.incomplete"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(b"a")
    with FileLock(cache / f".locks/models--org--model/{blob}.lock"):
        assert (fetch() / WEIGHTS).read_bytes() == LARGE[WEIGHTS]
    assert not partial.exists()


@pytest.mark.parametrize("is_offline", ["0", "1"])
def test_a_cached_model_with_no_ref_is_its_one_snapshot(hub, fetch, find, cache, is_offline):
    hub.repos["org/model"] = Repo(repo_files())
    snapshot = fetch()
    for folder in ("refs", "vllm-worker"):
        shutil.rmtree(cache / "models--org--model" / folder)
    assert [find(HF_HUB_OFFLINE=is_offline).model.source.path for _ in range(2)] == [snapshot] * 2


def test_a_commit_that_another_endpoint_pinned_is_not_taken_for_main(hub, fetch):
    hub.repos["org/model"] = Repo(repo_files())
    fetch(MODEL_REVISION=COMMIT)
    assert failure_of(fetch, HF_HUB_OFFLINE="1").code == "model_not_found"


@pytest.mark.parametrize("call", ["pathlib.Path.open", "os.scandir"])
def test_an_io_error_of_the_volume_is_not_the_models_fault(hub, fetch, find, monkeypatch, call):
    def fail(*args, **kwargs):
        raise OSError(errno.EIO, "Input/output error")

    hub.repos["org/model"] = Repo(repo_files())
    folder = fetch()
    with monkeypatch.context() as patched:
        patched.setattr(call, fail)
        failure = failure_of(find, MODEL_NAME=str(folder))
    assert (of_a_failed_start([failure])[0], failure.retryable) == (Whose.EITHER, True)
