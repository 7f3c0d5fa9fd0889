"""`deploy` changes what was named and nothing else, and shows no value that may be a secret."""

import copy
import json

import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.commands.conftest import repo_of
from tests.support.hub import COMMIT
from tests.support.models import LLAMA31_8B, TINY, adapter, repo_files, write_files
from tests.support.runpod_api import as_made_by, job_urls
from vllm_worker.endpoint.settings import from_api

UPDATE = ("deploy", "--name", "prod", "--yes")
NEW = ("--name", "new", "--image", "example/worker:v0.5.0", "--max-workers", "0", "--yes")
TEMPLATE = "Send no Bearer token. {% for message in messages %}{{ message.content }}{% endfor %}"
HARMLESS = {
    "MODEL_REVISION": COMMIT,
    "CUSTOM_CHAT_TEMPLATE": TEMPLATE,
    "MAX_MODEL_LEN": "4096",
    "LORA_SOURCES": "acme",
    "max_num_seqs": "32",
    "HF_TOKEN": "{{ RUNPOD_SECRET_hf }}",
    "DTYPE": "",
}
SECRET = {
    "API_KEY": "sesame-1",
    "REDIS_PASS": "sesame-2",
    "OTEL_EXPORTER_OTLP_HEADERS": "x-team=sesame-3",
    "A_PIN": "735463",
    "odd\nname: true": "sesame-4",
    "HTTPS_PROXY": "http://me:sesame-5@proxy",
    "SENTRY": "{{ RUNPOD_SECRET_a }} sesame-6",
}
ARGUMENTS = [
    "--max-num-batched-tokens 4096 --api-key sesame-7",
    "--api-key=sesame-8 --hf-token {{ RUNPOD_SECRET_hf }} --seed 3",
    "--api-k sesame-9 sesame-10 --enable-prefix-caching",
    """--model-loader-extra-config '{"password": "sesame 11"}' --seed 3""",
]
SHELL = {
    "MODEL": "other/model",
    "MODEL_NAME": "other/model",
    "API_KEY": "sesame-of-the-shell",
    "seed": "9",
    "HF_TOKEN": "hf_" + "sesame" * 5,
    "TRUST_REMOTE_CODE": "true",
    "MAX_MODEL_LEN": "2048",
    "WORKER_MODE": "http",
    "PORT": "3000",
}
CHANGES = {
    ("--image", "example/worker:v0.5.1"): {"image": "example/worker:v0.5.1"},
    ("--max-workers", "4"): {"max_workers": 4},
    ("--idle-timeout", "77"): {"idle_timeout": 77},
    ("--flashboot", "off"): {"flashboot": "off"},
    ("--env", "REQUEST_TIMEOUT=540"): {"env": {"REQUEST_TIMEOUT": "540"}},
}


def some_of(variables):
    return st.sets(st.sampled_from(sorted(variables))).map(
        lambda names: {name: variables[name] for name in sorted(names)}
    )


ENDPOINTS = st.tuples(
    st.sampled_from(["hub", "console", "github"]), some_of(HARMLESS | SECRET), st.sampled_from(["", *ARGUMENTS])
)
drawn = settings(max_examples=40, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])


def only_endpoint(api, model, maker, env, arguments):
    api.endpoints.clear()
    described = as_made_by(maker, model)
    described["env"] |= env | ({"VLLM_EXTRA_ARGS": arguments} if arguments else {})
    return api.add(described, job_urls("http://127.0.0.1:1"))


def shows_a_secret(text):
    return "sesame" in text or "735463" in text


@drawn
@given(ENDPOINTS, some_of(SHELL), st.sets(st.sampled_from(sorted(CHANGES)), min_size=1), st.booleans())
def test_only_what_is_named_changes(api, command, small, endpoint, shell, flags, names_its_model):
    described = only_endpoint(api, small, *endpoint)
    before = from_api(copy.deepcopy(described))
    model = [small] if names_its_model else []
    done = command(*UPDATE, *model, *(word for flag in sorted(flags) for word in flag), **shell)
    assert not shows_a_secret(done.said)
    if model and shell.keys() & {"MAX_MODEL_LEN", "WORKER_MODE"}:
        assert (done.code, "--env " in done.err, from_api(described)) == (1, True, before)
        return

    expected = vars(before) | {"env": before.env | ({"MODEL_REVISION": COMMIT} if model else {})}
    for change in map(CHANGES.get, flags):
        expected |= change | {"env": expected["env"] | change.get("env", {})}
    assert (done.code, vars(from_api(described))) == (0, expected), done.said


@drawn
@given(ENDPOINTS, some_of(SHELL))
def test_a_written_file_has_all_that_is_harmless_and_no_secret_and_changes_nothing(
    api, command, small, tmp_path, endpoint, shell
):
    described = only_endpoint(api, small, *endpoint)
    text = command("deploy", "--name", "prod", "--write", "-", **(shell | {"MODEL_NAME": ""})).out
    written = yaml.safe_load(text)
    assert not shows_a_secret(text)
    assert "name" not in written["env"] and written["name"] == "prod"
    harmless = {name: value for name, value in described["env"].items() if HARMLESS.get(name)}
    assert (written["env"] | {"MODEL_REVISION": written.get("revision")}).items() >= harmless.items()
    assert bool(written["env"].get("VLLM_EXTRA_ARGS")) == bool(endpoint[-1])

    (tmp_path / "prod.yaml").write_text(text)
    done = command("deploy", "--file", tmp_path / "prod.yaml", "--diff", **shell)
    assert done.code == 0, done.said


def test_a_file_that_keeps_a_secret_makes_no_endpoint_without_it(api, prod, command, tmp_path):
    prod["env"]["VLLM_EXTRA_ARGS"] = "--seed 1 --api-key sesame"
    del prod["env"]["TEAM"]
    command("deploy", "--name", "prod", "--write", tmp_path / "prod.yaml")
    done = command("deploy", "--file", tmp_path / "prod.yaml", "--name", "copy", "--yes")
    assert (done.code, "keeps '--api-key'" in done.err, api.changes) == (1, True, [])


def test_a_file_of_format_4_opens_whole(api, prod, command, small, tmp_path):
    """It had both limits of CUDA for an endpoint from RunPod's Hub, and left out what it took for a secret."""
    prod |= as_made_by("hub", small)
    prod["env"] |= {"CUSTOM_CHAT_TEMPLATE": TEMPLATE, "REDIS_PASS": "old", "VLLM_EXTRA_ARGS": ARGUMENTS[0]}
    (tmp_path / "prod.yaml").write_text(
        f"name: prod\nmodel: {small}\nimage: example/worker:v0.5.0\npools: [ADA_24, AMPERE_48]\nmin_cuda: '13.0'\n"
        "cuda_versions: ['13.0', '13.1', '13.2']\nexcluded_cards: [NVIDIA H200 NVL]\nmin_workers: 0\nmax_workers: 3\n"
        "execution_timeout: 600\ndisk_gb: 50\n"
        "env: {TOKENIZER_MODE: auto, RUNPOD_INIT_TIMEOUT: '800', REDIS_PASS: old}\n"
    )
    assert command("deploy", "--file", tmp_path / "prod.yaml", "--diff").code == 0


def test_a_file_in_another_encoding_is_refused(api, command, tmp_path):
    (tmp_path / "prod.yaml").write_bytes("name: caf\u00e9\nimage: a\npools: ADA_24".encode("cp1252"))
    assert "Save it as UTF-8" in command("deploy", "--file", tmp_path / "prod.yaml").err


def test_a_load_leaves_the_variables(api, prod, command, small):
    prod["env"] |= HARMLESS
    before = dict(prod["env"])
    assert (command(*UPDATE, small, "--users", "2").code, prod["env"]) == (0, before)


@pytest.mark.parametrize("words", [("deploy", *NEW), ("fit", "--write", "-")])
def test_a_setting_in_the_shell_stops_it_and_env_hands_it_over(api, command, small, words):
    stopped = command(*words, small, MAX_MODEL_LEN="8192")
    assert (stopped.code, "--env MAX_MODEL_LEN" in stopped.err, api.changes) == (1, True, [])
    assert "8192" in command(*words, small, "--env", "MAX_MODEL_LEN", MAX_MODEL_LEN="8192").out
    assert "your shell has none" in command(*words, small, "--env", "MAX_MODEL_LEN").err


@pytest.mark.parametrize("flags", [("--image", "a"), NEW])
def test_a_model_in_the_shell_is_not_deployed(api, command, small, flags):
    done = command("deploy", *flags, MODEL_NAME=small)
    assert (done.code, "--env MODEL_NAME" in done.err, api.changes) == (1, True, [])


@pytest.mark.parametrize("flags", [(), ("--env", "HF_TOKEN")])
def test_a_public_model_gets_no_token(api, hub, command, small, flags):
    assert command("deploy", small, *NEW, *flags, HF_TOKEN=hub.token, TRUST_REMOTE_CODE="true").code == 0
    assert (api.endpoints[0]["env"].keys() & {"HF_TOKEN", "TRUST_REMOTE_CODE"}, api.secrets) == (set(), {})


def test_a_gated_model_gets_its_token_as_a_secret_and_only_when_told(api, hub, command, small):
    hub.repos[small].gated = True
    assert "--env HF_TOKEN" in command("deploy", small, *NEW, HF_TOKEN=hub.token).err
    handing_over = ("deploy", small, *NEW, "--env", "HF_TOKEN")
    assert (command(*handing_over, "--diff", HF_TOKEN=hub.token).code, api.secrets) == (3, {})

    assert command(*handing_over, HF_TOKEN=hub.token).code == 0
    ((name, value),) = api.secrets.items()
    assert (api.endpoints[0]["env"]["HF_TOKEN"], value) == (f"{{{{ RUNPOD_SECRET_{name} }}}}", hub.token)
    assert hub.token not in json.dumps(api.changes)
    assert command(*handing_over, "--diff", HF_TOKEN=hub.token).code == 0
    assert command(*handing_over, "--name", "second", HF_TOKEN=hub.token).code == 0


@pytest.mark.parametrize("named", ["acme/small", "acme/small@v1"])
def test_the_commit_is_pinned(api, hub, command, small, named):
    hub.repos[small].revisions += ("v1",)
    assert command("deploy", named, *NEW).code == 0
    assert api.endpoints[0]["env"].items() >= {"MODEL_NAME": small, "MODEL_REVISION": COMMIT}.items()
    assert f"MODEL_REVISION={COMMIT}" in command("fit", named).out


def test_a_near_miss_of_the_pin_is_refused(api, prod, command, small):
    for words in (("deploy", small, *NEW), UPDATE):
        assert "Did you mean MODEL_REVISION" in command(*words, "--env", "MODEL_REVISON=abc").err
    assert api.changes == []


def test_another_model_gets_its_own_pin_and_nothing_of_the_old_ones_unasked(api, prod, own_hub, command):
    other = repo_of(own_hub, "acme/other", LLAMA31_8B)
    prod["env"] |= {"MODEL_REVISION": "a" * 40, "CUSTOM_CHAT_TEMPLATE": TEMPLATE}
    assert "--unset CUSTOM_CHAT_TEMPLATE" in command(*UPDATE, other).err
    assert command(*UPDATE, other, "--unset", "CUSTOM_CHAT_TEMPLATE").code == 0
    assert prod["env"].items() >= {"MODEL_REVISION": COMMIT, "MAX_MODEL_LEN": "8192", "TEAM": "search"}.items()


def test_a_load_balancer_scales_at_what_its_worker_takes(command, small):
    flags = ("--env", "WORKER_MODE=http", "--env", "MAX_NUM_SEQS=8", "--gpu", "H100", "--dry-run")
    assert json.loads(command("deploy", small, *NEW, *flags).out)["scaling"]["requestCount"] == 8


def test_an_adapter_and_its_base_are_both_pinned(api, own_hub, command):
    repo_of(own_hub, "org/base", TINY, repo_files())
    repo_of(own_hub, "acme/tune", TINY, adapter())  # with the base's config beside it, as Axolotl leaves it
    done = command("deploy", "acme/tune", *NEW)
    assert "is an adapter, and is served on org/base" in done.said
    assert api.endpoints[0]["env"].items() >= {"MODEL_REVISION": COMMIT, "BASE_MODEL_REVISION": COMMIT}.items()


@pytest.mark.parametrize("path", ["./merged", "{}/merged", "/runpod-volume/merged"])
def test_a_folder_that_no_worker_can_reach_is_refused(api, command, tmp_path, monkeypatch, path):
    monkeypatch.chdir(write_files(tmp_path / "merged", repo_files()).parent)
    done = command("deploy", path.format(tmp_path), "--gpu", "A40", *NEW)
    assert (done.code, "--volume ID" in done.err, api.changes) == (1, True, [])


def test_fit_gives_no_price_for_a_model_that_it_cannot_read(command):
    done = command("fit", "/runpod-volume/my-model", "--gpu", "A40")
    assert (done.code, "cannot be read" in done.err, "$" in done.said) == (1, True, False)


@pytest.mark.parametrize("gpu", ["H200", "BLACKWELL_32", "BLACKWELL_288", "AMPERE_24"])
def test_what_fit_writes_for_a_pool_passes_runpods_rules(api, command, small, tmp_path, gpu):
    assert command("fit", small, "--gpu", gpu, *NEW[:-1], "--write", tmp_path / "new.yaml").code == 0
    assert command("deploy", "--file", tmp_path / "new.yaml", "--yes").code == 0


def test_only_an_endpoint_with_active_workers_gets_slices(command, small):
    def excluded(*flags):
        plan = json.loads(command("fit", small, "--gpu", "AMPERE_24", "--json", *flags).out)
        return " ".join(plan["endpoint"]["gpu"].get("excludedTypes", ()))

    assert ("MIG" in excluded(), "MIG" in excluded("--min-workers", "1")) == (True, False)


def test_the_bill_has_blackwells_slow_start_and_the_price_for_nobody_to_wait(command, small):
    ada, blackwell = (json.loads(command("fit", small, "--gpu", gpu, "--json").out) for gpu in ("4090", "5090"))
    assert blackwell["start_s"] > ada["start_s"] + 40
    assert "For nobody to wait: --min-workers 1, from $2,580 a month." in command("fit", small, "--gpu", "H100").said
