"""Writes the Hub form and the settings reference. A test fails when they are out of date."""

import json
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vllm_worker.config import images
from vllm_worker.config.settings import Settings
from vllm_worker.fit.hardware import POOLS

ROOT = Path(__file__).parents[1]
# RunPod matches a host's version exactly, and its drivers move on. So the list runs to the last of this major version.
_MAJOR, _MINOR = map(int, images.DEFAULT.cuda.split("."))
CUDA_VERSIONS = [f"{_MAJOR}.{minor}" for minor in range(_MINOR, 10)]
_POOL_IDS = ("AMPERE_24", "ADA_24")
_CHATTING = ("Chat", "A fine-tune")
_PARSERS = {"auto": "From the model's files", "": "Unset"}


def _text(name: str, description: str | None = None) -> dict[str, Any]:
    """Also for numbers: a form sends 0 for a number that is left alone."""
    return {"name": name, "type": "string", "description": description, "default": ""}


def _choice(name: str, description: str | None, labels: dict[str, str]) -> dict[str, Any]:
    options = [{"label": label, "value": value} for value, label in labels.items()]
    return _text(name, description) | {"options": options, "default": options[0]["value"]}


def _switch(name: str, description: str) -> dict[str, Any]:
    """Off, it is sent as an empty value, which leaves the choice to the worker."""
    return _text(name, description) | {"type": "boolean", "default": False, "trueValue": "true", "falseValue": ""}


# In the form's order. A field with no description takes that of the settings model.
_FORM = {
    "MODEL_NAME": {"name": "Model", "type": "huggingface", "description": None},
    "HF_TOKEN": _text("Hugging Face token"),
    "MAX_MODEL_LEN": _text("Context length", "In tokens. Empty takes the longest that fits the GPU."),
    "ENABLE_THINKING": _choice("Thinking", None, {"": "As the model does by itself", "false": "Answer at once"}),
    "QUANTIZATION": _choice(
        "Weights", "FP8 halves plain weights as they load.", {"": "As in the checkpoint", "fp8": "Convert to FP8"}
    ),
    "TOOL_CALL_PARSER": _choice("Tool calls", "How the model's tool calls are read.", _PARSERS),
    "REASONING_PARSER": _choice("Reasoning", "How the model's thinking is parted from its answer.", _PARSERS),
    "TRUST_REMOTE_CODE": _switch("Trust the model's code", "Runs the Python code in the model's repo."),
    "MODEL_REVISION": _text("Model revision"),
    "BASE_MODEL_NAME": _text("Base of an adapter"),
    "TOKENIZER_NAME": _text("Tokenizer"),
    "GGUF_FILE": _text("GGUF file"),
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": _text("Name for callers"),
    "CUSTOM_CHAT_TEMPLATE": _text("Chat template"),
    "LORA_MODULES": _text("More LoRA adapters"),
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


def _preset(preset: dict[str, Any]) -> dict[str, Any]:
    defaults = {"MODEL_NAME": preset["model"]}
    if preset["task"] in _CHATTING:  # thinking would use up the examples' tokens
        defaults |= {"TOOL_CALL_PARSER": "auto", "REASONING_PARSER": "auto", "ENABLE_THINKING": "false"}
    return {"name": f"{preset['task']}: {preset['model']}", "defaults": defaults}


def _gpu_ids() -> str:
    """A slice of a Blackwell card takes minutes to start."""
    slices = [card for pool in POOLS if pool.id in _POOL_IDS for card in pool.cards if card.is_slice]
    return ",".join([*_POOL_IDS, *(f"-{card.runpod_id}" for card in slices)])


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
            "gpuIds": _gpu_ids(),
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
        one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        rows.append(f"| `{name.upper()}` | {default} | {field.description}{one_of} |")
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
