"""The variables that a model baked into the image fixes."""

import json
from collections.abc import Mapping
from pathlib import Path

from vllm_worker.config.values import tidy

MANIFEST = "variables.json"
_INCUMBENT_MANIFEST = Path("/local_model_args.json")
_MODEL_VARIABLES = ("MODEL_NAME", "MODEL_REVISION", "TOKENIZER_NAME", "TOKENIZER_REVISION", "GGUF_FILE")


def read_baked(baked_dir: Path) -> dict[str, str]:
    for path in (baked_dir / MANIFEST, _INCUMBENT_MANIFEST):
        try:
            return tidy({name: str(value) for name, value in json.loads(path.read_text()).items()})
        except (OSError, ValueError, AttributeError):
            continue
    return {}


def write_baked(baked_dir: Path, env: Mapping[str, str]) -> None:
    variables = {name: env[name] for name in (*_MODEL_VARIABLES, "QUANTIZATION") if name in env}
    baked_dir.mkdir(parents=True, exist_ok=True)
    (baked_dir / MANIFEST).write_text(json.dumps(variables, indent=1))
