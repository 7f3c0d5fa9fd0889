"""Writes the Hub form and the settings reference. A test fails when they are out of date."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vllm_worker.config import images
from vllm_worker.config.settings import Settings
from vllm_worker.fit.advice import cheapest_pool
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import POOLS
from vllm_worker.model.checkpoint import read_checkpoint
from vllm_worker.model.parts import Metadata
from vllm_worker.model.source import Folder
from vllm_worker.units import GIB

ROOT = Path(__file__).parents[1]
# RunPod matches a host's version exactly, and its drivers move on. So the list runs to the last of this major version.
_MAJOR, _MINOR = map(int, images.DEFAULT.cuda.split("."))
CUDA_VERSIONS = [f"{_MAJOR}.{minor}" for minor in range(_MINOR, 10)]


def _text(name: str, description: str | None = None) -> dict[str, Any]:
    """Also for numbers: a form sends 0 for a number that is left alone."""
    return {"name": name, "type": "string", "description": description, "default": ""}


def _choice(name: str, description: str | None, labels: dict[str, str]) -> dict[str, Any]:
    options = [{"label": label, "value": value} for value, label in labels.items()]
    return _text(name, description) | {"options": options, "default": options[0]["value"]}


def _switch(name: str, description: str | None = None, *, on: bool = False) -> dict[str, Any]:
    """Its default is sent as an empty value, which leaves the choice to the worker."""
    values = {"trueValue": "" if on else "true", "falseValue": "false" if on else ""}
    return {"name": name, "type": "boolean", "description": description, "default": on} | values


def _parsers(names: str) -> dict[str, str]:
    return {"auto": "From the model's files"} | {name: name for name in names.split()} | {"": "Unset"}


# In the form's order. A field with no description takes that of the settings model.
_FORM = {
    "MODEL_NAME": {"name": "Model", "type": "huggingface", "description": None},
    "HF_TOKEN": _text("Hugging Face token"),
    "MAX_MODEL_LEN": _text("Context length", "In tokens. Empty takes the longest that fits the GPU."),
    "START_MODE": _choice(
        "Start", None, {"auto": "Choose for me", "throughput": "Fastest generation", "fast": "Soonest start"}
    ),
    "QUANTIZATION": _choice(
        "Weights", "FP8 halves plain weights as they load.", {"": "As in the checkpoint", "fp8": "Convert to FP8"}
    ),
    "KV_CACHE_DTYPE": _choice(
        "KV cache", "FP8 doubles the tokens that the cache holds.", {"": "The model's precision", "fp8": "FP8"}
    ),
    "GPU_MEMORY_UTILIZATION": _text("Share of GPU memory", "The share of each GPU that vLLM takes, such as 0.9."),
    "TOOL_CALL_PARSER": _choice(
        "Tool calls",
        "How the model's tool calls are read.",
        _parsers("hermes qwen3_coder llama3_json mistral openai glm47 kimi_k2 deepseek_v31 gemma4 minimax_m2"),
    ),
    "REASONING_PARSER": _choice(
        "Reasoning",
        "How the model's thinking is parted from its answer.",
        _parsers("qwen3 deepseek_r1 deepseek_v3 openai_gptoss glm47 kimi_k2 gemma4 minimax_m2 mistral"),
    ),
    "TRUST_REMOTE_CODE": _switch("Trust the model's code", "Runs the Python code in the model's repo."),
    "ENFORCE_EAGER": _switch("No CUDA graphs", "Saves some GPU memory, and generates much more slowly."),
    "USE_ALL_GPUS": _switch("Use all GPUs", on=True),
    "MODEL_REVISION": _text("Model revision"),
    "TOKENIZER_NAME": _text("Tokenizer"),
    "GGUF_FILE": _text("GGUF file"),
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": _text("Name for callers"),
    "CUSTOM_CHAT_TEMPLATE": _text("Chat template"),
    "LORA_MODULES": _text("LoRA adapters"),
    "LORA_SOURCES": _text("LoRA adapters on request"),
    "MAX_CONCURRENCY": _text("Jobs at once"),
    "DEFAULT_MAX_TOKENS": _text("Default reply length"),
    "LOG_FORMAT": _choice("Log", None, {"text": "Text", "json": "JSON"}),
    "FIT_CHECK": _choice("If the model will not fit", None, {"enforce": "Refuse at once", "warn": "Try anyway"}),
    "ENGINE_FEATURES": _choice("Inside vLLM", None, {"": "All of the worker's features", "none": "Plain vLLM"}),
    "RUNPOD_INIT_TIMEOUT": _text(
        "Time for a start", "Seconds after which RunPod gives up on a worker that is starting. Its own limit is 420."
    )
    | {"default": "1200"},
    "VLLM_EXTRA_ARGS": _text("More vLLM flags"),
}


def _form_field(key: str, field: dict[str, Any]) -> dict[str, Any]:
    description = field["description"] or Settings.model_fields[key.lower()].description
    placing = {"required": key == "MODEL_NAME", "advanced": key not in ("MODEL_NAME", "HF_TOKEN")}
    return {"key": key, "input": field | {"description": description} | placing}


def _cheapest_pool_id(preset: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(preset["config"]))
        source = Folder.scan(Path(folder), preset["model"])
        checkpoint = read_checkpoint(source, [], source, {}, int(preset["checkpoint_gib"] * GIB))
    best = cheapest_pool(Case(Metadata(checkpoint), {}, POOLS[0].hardware()), counts=(1,))
    assert best, f"{preset['model']} fits no pool"
    return best.pool.id


def _preset(preset: dict[str, Any]) -> dict[str, Any]:
    parsers = {"TOOL_CALL_PARSER": "auto", "REASONING_PARSER": "auto"} if preset["task"] == "Chat" else {}
    # A preset cannot choose a GPU, so its name does.
    name = f"{preset['task']}: {preset['model']} ({_cheapest_pool_id(preset)} or larger)"
    return {"name": name, "defaults": {"MODEL_NAME": preset["model"]} | parsers}


def hub_json() -> str:
    presets = json.loads((ROOT / "builder/presets.json").read_text())
    listing = {
        "title": "vLLM worker",
        "description": "OpenAI-compatible vLLM that checks GPU fit before it downloads and survives engine crashes.",
        "type": "serverless",
        "category": "language",
        "config": {
            "runsOn": "GPU",
            "containerDiskInGb": 100,
            "gpuCount": 1,
            "gpuIds": "AMPERE_24,ADA_24",
            "allowedCudaVersions": CUDA_VERSIONS,
            "presets": [_preset(preset) for preset in presets],
            "env": [_form_field(key, field) for key, field in _FORM.items()],
        },
    }
    return json.dumps(listing, indent=2) + "\n"


def settings_page() -> str:
    rows = ["| Variable | Default | Meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        default = "" if field.default is None else f"`{str(field.default).lower()}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        rows.append(
            f"| `{name.upper()}` | {default}{''.join(f' or `{c}`' for c in choices[1:])} | {field.description} |"
        )
    page = (ROOT / "docs/settings.md").read_text()
    return re.sub(r"(?s)(<!-- generated.*?-->\n).*(<!-- end -->)", lambda m: m[1] + "\n".join([*rows, m[2]]), page)


def tests_json() -> str:
    text = (ROOT / ".runpod/tests.json").read_text()
    return re.sub(r'(?<="allowedCudaVersions": )\[.*\]', json.dumps(CUDA_VERSIONS), text)


def generated() -> dict[Path, str]:
    return {
        ROOT / ".runpod/hub.json": hub_json(),
        ROOT / ".runpod/tests.json": tests_json(),
        ROOT / "docs/settings.md": settings_page(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
