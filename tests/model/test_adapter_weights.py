import json
import struct

import pytest

from tests.support.models import safetensors, write_files
from vllm_worker.model.adapter_weights import CONFIG, WEIGHTS, Layout, made_ready, read_layout
from vllm_worker.model.source import Folder
from vllm_worker.model.weights import read_tensors

TEXT = Layout("model.", frozenset(("self_attn", "mlp")))
WRAPPER = Layout("model.text_model.", TEXT.blocks)


@pytest.fixture
def ready(tmp_path):
    def ready(module, layout=TEXT, dtype="F32", fill=b"\x01", alpha=16, **options):
        tensors = {f"base_model.model.{module}.lora_{half}.weight": (dtype, [8, 8]) for half in "AB"}
        files = {CONFIG: json.dumps({"lora_alpha": alpha}).encode(), WEIGHTS: safetensors(tensors, fill)}
        folder = made_ready(write_files(tmp_path / "given", files), tmp_path / "copy", layout, options)
        assert (folder / WEIGHTS).read_bytes().endswith(files[WEIGHTS][-256:])
        return read_tensors(Folder.scan(folder, ""), [WEIGHTS])[0].name.removeprefix("base_model.model.")

    return ready


@pytest.mark.parametrize("layout", [TEXT, WRAPPER, Layout("language_model.model.", TEXT.blocks)])
@pytest.mark.parametrize("prefix", ["model.", "model.text_model.", "model.language_model.", ""])
def test_the_text_layers_get_the_models_prefix(ready, layout, prefix):
    assert ready(f"{prefix}layers.0.mlp.up_proj", layout) == f"{layout.prefix}layers.0.mlp.up_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        ("transformer.h.0.attn.q_proj", {}, "has no module"),
        ("model.layers.0.attention.q_proj", {}, "has no module"),
        ("model.vision_model.encoder.layers.0.self_attn.q_proj", {}, "ENABLE_TOWER_CONNECTOR_LORA"),
        ("model.layers.0.self_attn.q_proj", {"lora_target_modules": ["o_proj"]}, "LORA_TARGET_MODULES"),
    ],
)
def test_what_would_not_attach_is_refused(ready, module, options, reason):
    with pytest.raises(ValueError, match=reason):
        ready(module, **options)


@pytest.mark.parametrize(("dtype", "code", "tail"), [("F32", "<f", 4), ("F16", "<e", 2), ("BF16", "<f", 2)])
@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 6e4])
def test_weights_that_are_not_finite_are_refused(ready, dtype, code, tail, value):
    def with_one(number):
        fill = b"".join(struct.pack(code, each)[-tail:] for each in (0.1, -3, number))
        return ready("model.layers.0.mlp.up_proj", dtype=dtype, fill=fill)

    with_one(-30_000)
    with pytest.raises(ValueError, match="NaN"):
        with_one(value)
    with pytest.raises(ValueError, match="lora_alpha"):
        ready("model.layers.0.mlp.up_proj", alpha=float("nan"))


def test_the_layout_is_that_of_the_text_layers(tmp_path):
    def layout(*names):
        write_files(tmp_path, {"model.safetensors": safetensors(dict.fromkeys(names, ("F32", [1])))})
        return read_layout(Folder.scan(tmp_path, ""), ["model.safetensors"])

    found = layout("model.vision_model.layers.0.attn.q.weight", "model.text_model.layers.0.mlp.up_proj.weight")
    assert found == Layout("model.text_model.", frozenset(("mlp",)))
    assert layout("backbone.layers.0.mixer.in_proj.weight") is None
