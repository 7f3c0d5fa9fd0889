"""All that comes before the engine, with a Hub on loopback: what is refused, what is fetched, and what vLLM gets."""

import json
import logging
import os
from pathlib import Path

import pytest

from tests.support.hub import COMMIT, Repo
from tests.support.models import (
    LLAMA3_70B,
    TINY,
    adapter,
    card,
    repo_files,
    safetensors,
    safetensors_header,
    write_files,
)
from vllm_worker.failures import Failure
from vllm_worker.startup import preflight

WEIGHTS = "model.safetensors"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
LORA = "base_model.model.model.layers.0.self_attn.o_proj"


def tokenizer(template=CHATML, eos="<|endoftext|>"):
    names = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    added = [{"id": number, "content": name, "special": True} for number, name in enumerate(names)]
    return {
        "tokenizer.json": json.dumps({"added_tokens": added}).encode(),
        "tokenizer_config.json": json.dumps({"eos_token": eos, "chat_template": template}).encode(),
    }


def with_tensors(**shapes):
    tensors = {f"{LORA}.lora_A.weight": [8, 64], f"{LORA}.lora_B.weight": [64, 8]} | shapes
    return adapter() | {
        "adapter_model.safetensors": safetensors({name: ("F32", shape) for name, shape in tensors.items()})
    }


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


BASE = repo_files(TINY | {"eos_token_id": 2}, **tokenizer(eos="<|im_end|>"))


@pytest.fixture
def prepare(own_hub, schema, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "probe", lambda *_: card(23.5))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "volume").mkdir()
    own_hub.repos["org/base"] = Repo(dict(BASE))

    def prepare(model="org/base", files=None, before_weights=lambda *_: None, **env):
        if files:
            own_hub.repos["/".join(model.split(":")[0].split("/")[:2])] = Repo(files)
        env = {"MODEL_NAME": model, "BASE_PATH": str(tmp_path / "volume")} | env
        return preflight.prepare(env, schema.as_in_image(), before_weights=before_weights)

    return prepare


def seen_by_vllm(prepared):
    return {file.name for file in Path(prepared.options["model"]).iterdir()}


def has_downloaded_weights(tmp_path):
    return bool(list((tmp_path / "volume").rglob("*.safetensors")))


def test_vllm_gets_local_files_and_may_fetch_no_media(prepare, caplog):
    with caplog.at_level(logging.INFO, "vllm_worker"):
        prepared = prepare()
    assert (seen_by_vllm(prepared), prepared.options["allowed_media_domains"]) == (set(BASE), ["none.invalid"])
    assert "generation_config" not in prepared.options  # its files agree
    assert f"org/base is at commit {COMMIT}" in caplog.text


def test_a_model_that_does_not_fit_is_not_downloaded(prepare, own_hub, tmp_path):
    header, size = safetensors_header({"model.weight": ("BF16", [70 * 10**9])})
    own_hub.repos["org/large"] = Repo(repo_files(LLAMA3_70B, **{WEIGHTS: header}), sizes={WEIGHTS: len(header) + size})
    with pytest.raises(Failure, match="model_does_not_fit"):
        prepare("org/large")
    assert not has_downloaded_weights(tmp_path)


def test_a_closed_worker_downloads_nothing(prepare, own_hub):
    with pytest.raises(Failure, match="ALLOW_NO_API_KEY"):
        prepare(WORKER_MODE="http", HTTP_HOST="0.0.0.0")
    assert own_hub.requests == []


def test_only_a_file_that_the_start_needs_can_stop_it(prepare, own_hub):
    extra = {"data_config.json": b"{}", "train_script.py": b"", "a/new.kind": b""}
    own_hub.repos["org/a"] = Repo(BASE | extra, withheld=tuple(extra))
    assert seen_by_vllm(prepare("org/a")) == set(BASE)
    own_hub.repos["org/b"] = Repo(BASE, withheld=("tokenizer_config.json",))
    with pytest.raises(Failure, match=r"lists 'tokenizer_config\.json' of org/b, but answers 404"):
        prepare("org/b")


def test_an_edit_on_the_volume_is_kept_aside_and_named(prepare, tmp_path, caplog):
    edited = json.dumps(TINY | {"mine": True})
    Path(prepare().options["model"], "config.json").write_text(edited)
    assert Path(prepare().options["model"], "config.json").read_bytes() == BASE["config.json"]
    (kept,) = (
        file for file in (tmp_path / "volume").rglob("*") if file.is_file() and file.read_bytes() == edited.encode()
    )
    assert str(kept) in caplog.text


def test_another_programs_unfinished_download_stays(prepare, tmp_path):
    theirs = tmp_path / "volume/huggingface-cache/hub/models--a--b/blobs/abc.incomplete"
    write_files(theirs.parent, {theirs.name: b"half"})
    os.utime(theirs, (0, 0))
    prepare()
    assert theirs.exists()


@pytest.mark.parametrize("env", [{}, {"MODEL_REVISION": "main"}])
def test_a_worker_with_a_copy_serves_the_branchs_head_like_one_with_none(prepare, own_hub, env):
    prepare(**env)
    own_hub.repos["org/base"] = Repo(BASE | {"notes.txt": b"new"}, revisions=("main", "b" * 40), commit="b" * 40)
    assert prepare(**env).options["model"].endswith("b" * 40)
    own_hub.statuses = [503] * 5
    assert prepare(**env).options["model"].endswith("b" * 40)
    assert prepare(MODEL_REVISION=COMMIT).options["model"].endswith(COMMIT)


def test_a_repo_that_has_moved_is_found_again_under_the_name_that_was_typed(prepare, own_hub):
    own_hub.moved["old/base"] = "org/base"
    assert prepare("old/base").options["model"] == prepare("old/base", HF_HUB_OFFLINE="1").options["model"]


def test_a_reasoning_parser_that_would_take_the_whole_reply_is_refused(prepare):
    with pytest.raises(Failure, match=r"invalid_config.*REASONING_PARSER"):
        prepare(REASONING_PARSER="qwen3")
    assert "reasoning_parser" not in prepare(REASONING_PARSER="auto").options
    assert prepare(REASONING_PARSER="qwen3", FIT_CHECK="warn").options["reasoning_parser"] == "qwen3"


def test_a_rehearsal_can_begin_during_the_download_whatever_the_weights_are_called(prepare):
    early = []
    index = json.dumps({"weight_map": {"a": "layers-0.safetensors"}}).encode()
    files = BASE | {"layers-0.safetensors": BASE[WEIGHTS], "model.safetensors.index.json": index}
    del files[WEIGHTS]
    prepare("org/layers", files, before_weights=lambda *both: early.append(both))
    assert len(early) == 1


@pytest.mark.parametrize("beside", [{}, {"config.json": BASE["config.json"], "optimizer.pt": b"a"}])
def test_an_adapter_is_served_under_its_name_on_its_base(prepare, beside):
    options = prepare("acme/tune", adapter(rank=32) | beside).options
    (module,) = map(json.loads, options["lora_modules"])
    assert (module["name"], options["enable_lora"], options["max_lora_rank"]) == ("acme/tune", True, 32)
    assert "models--org--base" in options["model"]
    assert "acme/tune" not in options["served_model_name"]


def test_an_adapter_brings_its_own_tokenizer_and_end_token(prepare):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    options = prepare("acme/tune", adapter() | tokenizer(template)).options
    assert "models--acme--tune" in options["tokenizer"]


def test_a_chat_ends_where_its_template_ends_a_turn(prepare):
    options = prepare("acme/merged", repo_files(TINY | {"eos_token_id": 0}, **tokenizer())).options
    assert json.loads(Path(options["generation_config"], "generation_config.json").read_text())["eos_token_id"] == [
        0,
        2,
    ]


@pytest.mark.parametrize(
    "strays",
    [adapter(), {"model.safetensors.index.json": b'{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'}],
)
@pytest.mark.parametrize("is_a_folder", [False, True])
def test_vllm_sees_only_the_weights_that_were_chosen(prepare, tmp_path, strays, is_a_folder):
    folder = write_files(tmp_path / "out", BASE | strays)
    prepared = prepare(str(folder)) if is_a_folder else prepare("acme/out", BASE | strays)
    assert {name for name in seen_by_vllm(prepared) if "safetensors" in name} == {WEIGHTS}
    assert {file.name for file in folder.iterdir()} == set(BASE | strays)


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("acme/run/checkpoint-500", under("checkpoint-500", BASE) | under("checkpoint-1000", BASE)),
        ("hf://acme/run/tree/main/checkpoint-500", None),
        ("acme/run", under("checkpoint-500", BASE) | {"README.md": b""}),
    ],
)
def test_a_model_in_a_folder_of_its_repo(prepare, own_hub, model, files):
    own_hub.repos["acme/run"] = Repo(files or under("checkpoint-500", BASE))
    prepared = prepare(model)
    assert (Path(prepared.options["model"]).name, seen_by_vllm(prepared)) == ("checkpoint-500", set(BASE))


EMBEDDINGS = "base_model.model.model.embed_tokens"
UNMERGED = safetensors(
    {f"{LORA}.base_layer.weight": ("F32", [64, 64]), f"{LORA}.lora_A.default.weight": ("F32", [8, 64])}
)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (under("checkpoint-500", BASE) | under("checkpoint-1000", BASE), "checkpoint-500.*checkpoint-1000"),
        (repo_files(**{WEIGHTS: UNMERGED}), "merge_and_unload"),
        (adapter(use_dora=True), "DoRA.*merge_and_unload"),
        (adapter(modules_to_save=["lm_head"]), "added tokens.*merge_and_unload"),
        (adapter(trainable_token_indices=[5]), "trained tokens"),
        (with_tensors(**{f"{EMBEDDINGS}.weight": [1002, 64]}), "tokens were added"),
        (with_tensors(**{f"{EMBEDDINGS}.lora_embedding_A": [8, 1002]}), "tokens were added"),
        (adapter(width=128), "another size"),
        (adapter(base_model_name_or_path="/workspace/base"), "Set BASE_MODEL_NAME"),
        (adapter(task_type="SEQ_CLS"), "SEQ_CLS"),
    ],
)
def test_what_vllm_would_not_serve_rightly_is_refused_before_the_download(prepare, tmp_path, files, said):
    with pytest.raises(Failure, match=said):
        prepare("acme/run", files)
    assert not has_downloaded_weights(tmp_path)


def test_another_base_can_be_named(prepare):
    options = prepare(
        "acme/run", adapter(base_model_name_or_path="/workspace/base"), BASE_MODEL_NAME="org/base"
    ).options
    assert "models--org--base" in options["model"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (adapter(base_model_name_or_path="org/other"), "trained on 'org/other'"),
        (adapter(base_model_name_or_path="unsloth/base-bnb-4bit"), None),
        (adapter() | tokenizer("{% for m in messages %}### {{ m.content }}{% endfor %}", "<|im_end|>"), "template"),
        (adapter() | tokenizer(eos="<|im_start|>"), "does not stop"),
        (adapter() | tokenizer(eos="<|im_end|>"), None),
    ],
)
def test_an_adapter_beside_others_must_be_of_this_base_and_this_format(prepare, own_hub, files, said):
    own_hub.repos["acme/a"] = Repo(files)
    if said:
        with pytest.raises(Failure, match=said):
            prepare(LORA_MODULES="a=acme/a")
    assert prepare(LORA_MODULES="a=acme/a", FIT_CHECK="warn" if said else "enforce").options["lora_modules"]
