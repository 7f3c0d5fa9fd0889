"""The same flags go to the worker's reader and to vLLM's parser, in every spelling that vLLM takes."""

import json
import os
import random
import shlex
import subprocess

import yaml

from tests.support import ROOT
from vllm_worker.config import worker_vllm
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.flags import is_reserved, to_arguments
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Failure

OBJECTS = {
    "hf_overrides": {"max_position_embeddings": 65536, "text_config": {"a_b": "x-y", "c": ["p", "q"], "d": False}},
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    "override_generation_config": {"temperature": 0.5},
    "limit_mm_per_prompt": {"image": 2},
    "compilation_config": {"cudagraph_capture_sizes": [1, 2]},
}
LISTS = {"ignore_patterns": ["a/*", "b,c"], "allowed_media_domains": ["a.example"], "cudagraph_capture_sizes": [1, 8]}
TEXTS = {"code_revision": "v1.10", "response_role": "a b", "download_dir": "/a.b/c=d", "optimization_level": 1}
# The worker resolves these itself, and hands vLLM the result.
RESOLVED = {"tokenizer_revision", "lora_modules", "spec_method", "spec_model", "spec_tokens"}


def value_for(name, flag, chance):
    if name in OBJECTS | LISTS | TEXTS:
        return (OBJECTS | LISTS | TEXTS)[name]
    if flag.choices and flag.kind in ("text", "int"):
        return chance.choice(flag.choices)
    numbers = ["2k", "4K", 512] if name in ("max_model_len", "max_num_batched_tokens") else [1, 2, 64]
    samples = {"bool": [True, False], "switch": [True], "int": numbers, "float": [0.25, 0.5]}
    return chance.choice(samples.get(flag.kind, [None]))


def dotted(prefix, value):
    if isinstance(value, dict):
        return [word for key, inner in value.items() for word in dotted(f"{prefix}.{key}", inner)]
    if isinstance(value, list) and isinstance(value[0], str):
        return [f"{prefix}+", ",".join(value)]
    return [prefix, value if isinstance(value, str) else json.dumps(value)]


def spelled(name, flag, value, chance):
    whole = f"--{'no_' if value is False else ''}{name}"
    spellings = [whole, whole.replace("_", "-"), whole[: chance.randint(len(whole) // 2, len(whole))]]
    word = chance.choice([*spellings, *(flag.aliases if value is not False else ())])
    if name == "optimization_level":
        return chance.choice([[f"-O{value}"], [f"-O={value}"], ["-O", str(value)]])
    if isinstance(value, bool):
        return [word]
    if isinstance(value, list):
        return [word, *map(str, value)]
    if isinstance(value, dict) and chance.random() < 0.6:
        return dotted(word, value)
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    return chance.choice([[word, text], [f"{word}={text}"]])


def as_yaml(values, flags, chance):
    content = {}
    for name, value in values.items():
        key = name.replace("_", "-")
        negated = flags[name].kind == "bool" and not value and chance.random() < 0.5
        content |= {f"no-{key}": True} if negated else {key: value}
    return yaml.safe_dump(content)


def command_lines(schema, folder, chance):
    ours = RESOLVED | {name.lower() for name in (*worker_vllm.FALLBACKS, *worker_vllm.IGNORED)}
    usable = {name: flag for name, flag in schema.flags.items() if not is_reserved(name) and name not in ours}
    names = [name for name, flag in usable.items() if value_for(name, flag, chance) is not None]
    assert len(names) > 190
    for number, name in enumerate(names * 3 + [*OBJECTS, *LISTS, *TEXTS] * 10):
        in_file, on_line = ({n: value_for(n, usable[n], chance) for n in chance.sample(names, 2)} for _ in range(2))
        chance.choice([in_file, on_line])[name] = value_for(name, usable[name], chance)
        (file := folder / f"{number}.yaml").write_text(as_yaml(in_file, usable, chance))
        words = [word for n, value in on_line.items() for word in spelled(n, usable[n], value, chance)]
        yield [*words, "--config", str(file)]


def parsed_by_vllm(lines, schema, result):
    command = [Installation.find(os.environ).python, ROOT / "tests/support/in_engine/parse_flags.py", result]
    env = engine_environment(os.environ, schema)
    subprocess.run(command, input=json.dumps(lines), text=True, env=env, check=True, stdout=subprocess.DEVNULL)
    return json.loads(result.read_text())


def test_flags_mean_what_they_mean_to_vllm(schema, tmp_path):
    def read(words):
        try:
            return read_deployment({"MODEL_NAME": "org/model", "VLLM_EXTRA_ARGS": shlex.join(words)}, schema).options
        except Failure as refusal:
            return refusal

    typed = list(command_lines(schema, tmp_path, random.Random(0)))
    ours = [read(words) for words in typed]
    passed_on = [[] if isinstance(options, Failure) else to_arguments(options, schema) for options in ours]
    results = parsed_by_vllm(typed + passed_on, schema, tmp_path / "result.json")
    taken = [row for row in zip(typed, ours, results, results[len(typed) :], strict=False) if row[2] is not None]
    assert len(taken) > 400
    for words, options, from_typed, from_ours in taken:
        if isinstance(options, Failure):  # vLLM refuses this too, a step after its parser
            assert options.message == "ENABLE_AUTO_TOOL_CHOICE needs TOOL_CALL_PARSER.", words
            continue
        assert from_ours == from_typed, words
        plain = {name: value for name, value in from_typed.items() if type(value) in (bool, int, float, dict)}
        assert {name: str(options[name]) for name in plain} == {name: str(value) for name, value in plain.items()}
