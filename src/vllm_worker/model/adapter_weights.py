"""Whether an adapter's weights would attach to the model, and would harm nobody.

vLLM matches an adapter's tensors to its layers by name, and silently skips those that match none. A NaN in one request
reaches the others of its batch, and later ones through the KV cache.
"""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vllm_worker.config.flags import Options
from vllm_worker.model.source import DamagedFileError, Folder, Source, read_json
from vllm_worker.model.weights import read_header, read_tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_OF_PEFT = "base_model.model."
# Where a text model, and the multimodal wrappers around one, keep its layers.
_TEXT_PREFIXES = (
    *("model.", "model.text_model.", "model.language_model.", "language_model.model.", "model.language_model.model."),
    *("thinker.model.", "llm.model."),
)
_IN_A_LAYER = re.compile(r"(?P<prefix>.*?)layers\.\d+\.(?P<block>\w+)\.")
_OF_A_TOWER = re.compile(r"vis|audio|connector|projector|merger")
_OF_THE_ENDS = re.compile(r"\b(lm_head|embed_tokens|score|classifier)\b")
_PACKED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"} | dict.fromkeys(
    ("gate_proj", "up_proj"), "gate_up_proj"
)

# The bytes of a value, and the least top byte, without its sign, of one that is NaN or from about 2**15 up.
_FLOATS = {"F64": (8, 0x41), "F32": (4, 0x47), "BF16": (2, 0x47), "F16": (2, 0x78), "F8_E5M2": (1, 0x78)}
_TOWERS_LEFT_OUT = (
    "it has trained the model's towers for images or sound too, which vLLM would leave as they are. "
    "Set ENABLE_TOWER_CONNECTOR_LORA=true, or LANGUAGE_MODEL_ONLY=true if you send only text"
)
_LARGEST_ALPHA = 2**20
_READ_BYTES = 2**22


@dataclass(frozen=True)
class Layout:
    """How the model's checkpoint names its text layers. vLLM takes an adapter's names as it takes those."""

    prefix: str
    blocks: frozenset[str]  # such as self_attn and mlp


def read_layout(source: Source, weight_files: Collection[str]) -> Layout | None:
    """Returns None for names that are not of the usual kind. Adapters are then left as they are."""
    shards = [name for name in weight_files if name.endswith(".safetensors")]
    index = read_json(source, "model.safetensors.index.json").get("weight_map") if shards[1:] else None
    names = index if isinstance(index, dict) else [tensor.name for tensor in read_tensors(source, shards)]
    in_layers = [found for found in map(_IN_A_LAYER.match, names) if found and found["prefix"] in _TEXT_PREFIXES]
    if not in_layers:
        return None
    ((prefix, _),) = Counter(found["prefix"] for found in in_layers).most_common(1)
    return Layout(prefix, frozenset(found["block"] for found in in_layers))


def renamed(name: str, layout: Layout) -> str:
    """Moves a tensor of the text model under the wrapper's prefix, or the other way round."""
    bare = name.removeprefix(_OF_PEFT)
    for prefix in (*_TEXT_PREFIXES, ""):
        if prefix != layout.prefix and bare.startswith((f"{prefix}layers.", f"{prefix}embed_tokens.")):
            return _OF_PEFT + layout.prefix + bare.removeprefix(prefix)
    return name


def why_it_would_not_attach(names: Iterable[str], layout: Layout, options: Options) -> str | None:
    bare = [renamed(name, layout).removeprefix(_OF_PEFT) for name in names if "lora_" in name]
    of_text = [name for name in bare if not _OF_A_TOWER.search(name)]
    if not of_text and options.get("enable_tower_connector_lora"):
        return None
    if not of_text:
        return "it changes nothing in the text model; for the towers alone, set ENABLE_TOWER_CONNECTOR_LORA=true"

    of_layers = [name for name in of_text if not _OF_THE_ENDS.search(name)]
    for name in of_layers:
        found = _IN_A_LAYER.match(name)
        if not (found and found["prefix"] == layout.prefix and found["block"] in layout.blocks):
            return f"the model has no module {name.partition('.lora_')[0][:100]!r}"

    targets = options.get("lora_target_modules")
    modules = {name.partition(".lora_")[0].rpartition(".")[2] for name in of_text}
    if targets and not any(module in targets or _PACKED.get(module) in targets for module in modules):
        return "none of its modules is among LORA_TARGET_MODULES"
    return None


def ready_in_place(path: str, cache_home: Path, layout: Layout | None, options: Options) -> str:
    """For an adapter that the operator names by its folder. A renamed copy has the same path at every start."""
    stat = Path(path, WEIGHTS).stat()
    key = hashlib.sha256(f"{path} {stat.st_size} {layout and layout.prefix}".encode()).hexdigest()[:16]
    ready = made_ready(Path(path), cache_home / "renamed-adapters" / key, layout, options)
    return path if ready == Path(path) else str(ready)


def made_ready(folder: Path, scratch: Path, layout: Layout | None, options: Options) -> Path:
    """Returns the folder, or `scratch` with a copy whose names attach. Raises ValueError with the reason."""
    try:
        return _made_ready(folder, scratch, layout, options)
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError):
        raise ValueError("its files are damaged") from None
    except DamagedFileError:
        raise ValueError("its weights are cut short or damaged") from None


def _made_ready(folder: Path, scratch: Path, layout: Layout | None, options: Options) -> Path:
    _check_scale(json.loads((folder / CONFIG).read_bytes()))
    with (folder / WEIGHTS).open("rb") as file:
        entries, data_offset = read_header(Folder(folder, "the adapter", frozenset([WEIGHTS])), WEIGHTS)
        if not all(_is_in_range(file, data_offset, entry) for entry in entries.values()):
            raise ValueError("some of its weights are NaN, infinite or huge, so its training has diverged")
        if layout is None:
            return folder
        reason = why_it_would_not_attach(entries, layout, options)
        if reason:
            raise ValueError(reason)
        if _has_trained_a_tower(file, data_offset, entries) and not _has_chosen_for_towers(options):
            raise ValueError(_TOWERS_LEFT_OUT)

        mapped = {renamed(name, layout): entry for name, entry in entries.items()}
        if mapped.keys() == entries.keys():
            return folder
        if len(mapped) < len(entries):
            raise ValueError("it holds the same layers under two names")
        header = json.dumps(mapped).encode()
        header += b" " * (-len(header) % 8)
        scratch.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / CONFIG, scratch / CONFIG)
        with (scratch / WEIGHTS).open("wb") as copy:
            copy.write(len(header).to_bytes(8, "little") + header)
            file.seek(data_offset)
            shutil.copyfileobj(file, copy)
    return scratch


def _has_trained_a_tower(file: BinaryIO, data_offset: int, entries: dict[str, Any]) -> bool:
    """With all-linear, a training on text alone leaves the second half of a tower's adapter at zero."""
    for name, entry in entries.items():
        if _OF_A_TOWER.search(name) and ".lora_B." in name:
            start, end = entry["data_offsets"]
            file.seek(data_offset + start)
            if file.read(end - start).strip(b"\0"):
                return True
    return False


def _has_chosen_for_towers(options: Options) -> bool:
    return bool(options.get("enable_tower_connector_lora") or options.get("language_model_only"))


def _check_scale(config: dict[str, Any]) -> None:
    """vLLM multiplies the weights by alpha over the rank, which must not make them NaN or huge."""
    alphas = [config.get("lora_alpha", 1), *(config.get("alpha_pattern") or {}).values()]
    for alpha in alphas:
        if not (isinstance(alpha, int | float) and abs(alpha) <= _LARGEST_ALPHA):
            raise ValueError(f"its lora_alpha is not a number up to {_LARGEST_ALPHA:,}")
    ranks = [config.get("r", 1), *(config.get("rank_pattern") or {}).values()]
    for rank in ranks:
        if not (isinstance(rank, int | float) and rank >= 1 and rank % 1 == 0):
            raise ValueError("its rank r is not a whole number from 1 up")


def _is_in_range(file: BinaryIO, data_offset: int, entry: dict[str, Any]) -> bool:
    if entry["dtype"] not in _FLOATS:
        return True
    value_bytes, least_bad = _FLOATS[entry["dtype"]]
    good = bytes(top for top in range(256) if top & 0x7F < least_bad)
    start, end = entry["data_offsets"]
    file.seek(data_offset + start)
    for position in range(start, end, _READ_BYTES):
        top_bytes = file.read(min(_READ_BYTES, end - position))[value_bytes - 1 :: value_bytes]
        if top_bytes.translate(None, good):
            return False
    return True
