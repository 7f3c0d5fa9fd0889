"""How large a checkpoint's weights are, from the headers of its files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm_worker.model.source import Source, damaged, read_json

MOST_HEADERS_FROM_THE_HUB = 8  # each is a request against its rate limit
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_LAYER = re.compile(r"^model\.(?:language_model\.)?layers\.(\d+)\.")
_ENCODER = re.compile(r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector)\.")
# The speech of Qwen's Omni models, which vLLM skips, and n-gram tables, which it keeps in the host's RAM.
_NOT_ON_THE_GPU = re.compile(r"^(talker|token2wav|code2wav)\.|engram\.embed|\.ngram_embedding\.")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    size_bytes: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Weights:
    float_values: int = 0  # cast to the engine's dtype when loaded
    packed_bytes: int = 0  # loaded as stored
    encoder_share: float = 0.0  # image and audio towers
    guessed: bool = False  # from the config alone, so no ground for a refusal
    doubtful_share: float = 0.0  # counted, though vLLM may not load it


def read_tensors(source: Source, names: list[str]) -> list[Tensor]:
    with ThreadPoolExecutor(16) as pool:
        headers = pool.map(lambda name: read_header(source, name)[0], names)
        return [_tensor(key, entry) for entries in headers for key, entry in entries.items()]


def sample_tensors(source: Source, names: list[str]) -> list[Tensor]:
    """Reads a few shards' headers. The others' tensors come from the index, sized like their kin in those few."""
    last = MOST_HEADERS_FROM_THE_HUB - 1
    sampled = sorted({names[step * (len(names) - 1) // last] for step in range(last + 1)})
    tensors = read_tensors(source, sampled)
    weight_map = read_json(source, "model.safetensors.index.json").get("weight_map")
    by_file = defaultdict(list)
    if isinstance(weight_map, dict):
        for name, file in weight_map.items():
            by_file[str(file)].append(name)
    unread = {file: by_file[file] or [""] for file in names if file not in sampled}
    return [*tensors, *_like(tensors, unread, source)]


def _like(known: list[Tensor], unread: dict[str, list[str]], source: Source) -> Iterator[Tensor]:
    kin = {_kind(tensor.name): tensor for tensor in known}
    bytes_by_dtype = Counter({"BF16": 0})
    for tensor in known:
        bytes_by_dtype[tensor.dtype] += tensor.size_bytes
    typical = Tensor("", bytes_by_dtype.most_common(1)[0][0], bytes_by_dtype.total() // max(1, len(known)) or 1)
    for file, names in unread.items():
        models = [kin.get(_kind(name), typical) for name in names]
        scale = source.size_bytes(file) / max(1, sum(model.size_bytes for model in models))
        for name, model in zip(names, models, strict=True):
            yield Tensor(name, model.dtype, int(model.size_bytes * scale))


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def read_header(source: Source, name: str) -> tuple[dict[str, Any], int]:
    """Returns the entry of each tensor, and where their data begins."""
    length = int.from_bytes(source.read(name, 0, 8), "little")
    is_plausible = length <= _MAX_HEADER_BYTES and source.size_bytes(name) > 8
    try:
        entries: dict[str, Any] = json.loads(source.read(name, 8, length) if is_plausible else b"")
        entries.pop("__metadata__", None)
        data_bytes = sum(_tensor(key, entry).size_bytes for key, entry in entries.items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise damaged(source, name, "is not a safetensors file (a Git LFS pointer, perhaps)") from error
    if 8 + length + data_bytes > source.size_bytes(name):
        raise damaged(source, name, "is cut short")
    return entries, 8 + length


def _tensor(name: str, entry: dict[str, Any]) -> Tensor:
    start, end = map(int, entry["data_offsets"])
    return Tensor(name, str(entry["dtype"]), max(0, end - start), tuple(map(int, entry.get("shape", ()))))


def weigh(tensors: list[Tensor], *, layers: int | None, tied_head: bool, speculates: bool) -> Weights:
    """Leaves out what vLLM does not put on the GPU, such as a tied output head and layers for speculation."""

    def is_loaded(name: str) -> bool:
        if (tied_head and name.endswith("lm_head.weight")) or _NOT_ON_THE_GPU.search(name):
            return False
        layer = _LAYER.match(name)
        return speculates or not (name.startswith("mtp.") or (layer and layers and int(layer[1]) >= layers))

    loaded = [tensor for tensor in tensors if is_loaded(tensor.name)]
    encoder_bytes = sum(tensor.size_bytes for tensor in loaded if _ENCODER.search(tensor.name))
    return Weights(
        float_values=sum(t.size_bytes // _FLOAT_BYTES[t.dtype] for t in loaded if t.dtype in _FLOAT_BYTES),
        packed_bytes=sum(t.size_bytes for t in loaded if t.dtype not in _FLOAT_BYTES),
        encoder_share=encoder_bytes / max(1, sum(tensor.size_bytes for tensor in loaded)),
    )


def weigh_by_size(size_bytes: int, *, quantized: bool, parameters: int | None) -> Weights:
    """`parameters` is given where the config says float32. Many such checkpoints hold 16 bits all the same."""
    if quantized:
        return Weights(packed_bytes=size_bytes)
    return Weights(float_values=size_bytes // (4 if parameters and size_bytes > 3 * parameters else 2))
