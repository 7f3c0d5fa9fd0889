"""Which of a repository's files are fetched: one weight format, and all else that is not known to be redundant."""

import re
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import PurePosixPath

from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.model.source import Source, read_json

_REDUNDANT = re.compile(
    r"(.*/)?(\.[^/]*|LICEN[CS]E[^/]*|NOTICE[^/]*)|\..*|.*\.(md|pdf|png|jpe?g|gif|svg|webp|mp4|ipynb)"  # for readers
    r"|(onnx|openvino|coreml|original|metal|mlx|tf|tflite)/.*"  # for other runtimes
    r"|.*\.(h5|msgpack|ot|tflite|mlmodel|nemo|llamafile|keras)|(model|(en|de)coder)[^/]*\.onnx[^/]*|openvino[^/]*"
    r"|(checkpoint-\d+|global_step\d+|runs|wandb|logs)/.*|.*\.tfevents\..*"  # left over from training
    r"|(training_args|optimizer|scheduler|scaler|rng_state)[^/]*\.(bin|pth?)|trainer_state\.json"
    r"|(all|train|eval|test|predict)_results\.json",
    re.IGNORECASE,
)
_TENSORS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|gguf|tensors|onnx|npz)")
# The whole model once more: in another format, sharding or precision.
_WHOLE_MODEL = re.compile(r"(pytorch_model|model|consolidated)([-.][^/]*)?\.(safetensors|bin|pth?|ckpt)")
_TOKENIZER = re.compile(r".*(token|vocab|tekken|merges|piece|bpe).*|.*\.(model|spm)", re.IGNORECASE)
_VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_ABOUT_A_TOKENIZER = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
_NEEDS_NO_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
_CONFIGS = ("config.json", "params.json", "adapter_config.json")
_INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}
_OF_SENTENCE_TRANSFORMERS = re.compile(r"\d+_[A-Z]\w+")
_OF_A_TRAINER = re.compile(r"merged|final|best|last|checkpoint|epoch|step")
_READ_BY_NAME = re.compile(
    r"((generation|tokenizer|adapter|hf_quant|sentence_bert|(video_)?(pre)?processor)_)?config\.json"
    rf"|chat_template\.\w+|additional_chat_templates/.+|modules\.json|{_OF_SENTENCE_TRANSFORMERS.pattern}/.+"
)
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
_NOT_WEIGHTS = ("adapter_*", "training_args*", "optimizer*", "scheduler*", "scaler*", "rng_state*", "openvino*")


def wanted_files(names: Collection[str], weights: Collection[str]) -> list[str]:
    """All that is fetched beside and with these weights. With no weights, as for a tokenizer, no other tensors are."""
    is_an_adapter = are_an_adapters(weights)
    # A whole model may have parts in folders, such as a codec or the adapters of its tasks.
    other_models = tuple(
        f"{folder}/" for folder in model_folders(names) if is_an_adapter or _OF_A_TRAINER.match(folder)
    )
    beside = (name for name in names if not (name.startswith(other_models) or _is_redundant(name, names, weights)))
    return sorted({*beside, *(name for name in weights if name in names)})


def shapes_answers(name: str) -> bool:
    """Without any other file, Transformers and vLLM either do as well or fail. Without one of these, they guess."""
    return bool(_READ_BY_NAME.fullmatch(name)) or name in _VOCABULARIES


def are_an_adapters(weights: Collection[str]) -> bool:
    return any(name.startswith("adapter_model.") for name in weights)


def has_whole_weights(names: Collection[str]) -> bool:
    return any(_WHOLE_MODEL.fullmatch(name) for name in names)


def holds_a_model(names: Collection[str]) -> bool:
    """Goes by the top level. An adapter counts too."""
    return any(name in _CONFIGS or name.endswith(".gguf") for name in names if "/" not in name)


def model_folders(names: Collection[str]) -> list[str]:
    """Returns the folders that have a model or an adapter of their own, such as a training's checkpoints."""
    by_folder = defaultdict(list)
    for name in names:
        folder, _, file = name.rpartition("/")
        by_folder[folder].append(file)
    with_weights = (folder for folder, files in by_folder.items() if any(map(_is_of_weights, files)))
    return sorted(
        (folder for folder in with_weights if folder and set(_CONFIGS) & set(by_folder[folder])), key=in_natural_order
    )


def in_natural_order(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _is_of_weights(file: str) -> bool:
    return bool(_WHOLE_MODEL.fullmatch(file)) or file.startswith("adapter_model.") or file.endswith(".safetensors")


def strays(source: Source, weights: Collection[str]) -> list[str]:
    """Returns the files that vLLM would take for a part of these weights, or for their index."""
    suffixes = {PurePosixPath(name).suffix for name in weights}
    if not suffixes or not suffixes <= _INDEXES.keys() or any(name.startswith("consolidated") for name in weights):
        return []
    indexes = [index for index in _INDEXES.values() if index in source.files]
    if any(_listed_in(source, index) == set(weights) for index in indexes if index == _INDEXES[".safetensors"]):
        return []  # vLLM then goes by it
    tensors = [name for suffix in (".safetensors", *suffixes) for name in _matching(source, f"*{suffix}")]
    others = [name for name in tensors if name not in weights and not fnmatch(name, "training_args*")]
    stale = [index for index in indexes if index.removesuffix(".index.json").endswith((".safetensors", *suffixes))]
    return sorted({*others, *(index for index in stale if _listed_in(source, index) != set(weights))})


def _is_redundant(name: str, names: Collection[str], weights: Collection[str]) -> bool:
    if _REDUNDANT.fullmatch(name):
        return True
    if not _TENSORS.fullmatch(name):
        return False
    if not weights or are_an_adapters(weights) or _WHOLE_MODEL.fullmatch(name) or name.startswith("adapter_model."):
        return True
    if name.endswith(".gguf"):
        return "mmproj" not in name.lower() or not any(weight.endswith(".gguf") for weight in weights)
    as_safetensors = re.sub(r"(pytorch_)?(\w+)\.bin$", r"\2.safetensors", name)
    return as_safetensors != name and as_safetensors in names


def has_tokenizer(source: Source) -> bool:
    if any(_TOKENIZER.fullmatch(name) for name in source.files - _ABOUT_A_TOKENIZER):
        return True
    config = read_json(source, "tokenizer_config.json")
    return "auto_map" in config or config.get("tokenizer_class") in _NEEDS_NO_VOCABULARY


def vocabulary_file(source: Source) -> str | None:
    """Returns the one that a tokenizer is read from. Many repos have a second, which may be anything."""
    return next((name for name in _VOCABULARIES if name in source.files), None)


def adapter_files(source: Source) -> list[str]:
    return _matching(source, "adapter_model.safetensors") or _matching(source, "adapter_model.bin")


def weight_files(source: Source, load_format: str, gguf_file: str | None) -> list[str]:
    """Chooses a format in vLLM's own order of preference. Shards that the source lacks are named too."""
    if load_format == "dummy":
        return []
    if load_format == "tensorizer":
        return _matching(source, "*.tensors")
    if load_format == "gguf" or gguf_file:
        return _gguf_files(source, gguf_file)
    mistral = _matching(source, "consolidated*.safetensors")
    if load_format == "mistral" or (load_format == "auto" and mistral and "params.json" in source.files):
        return _with_all_shards(mistral)
    formats = [
        ("model.safetensors.index.json", "*.safetensors"),
        ("pytorch_model.bin.index.json", "*.bin"),
        ("", "*.pt"),
    ]
    if load_format == "pt":
        del formats[0]
    for index, pattern in formats:
        present = [
            name
            for name in _matching(source, pattern)
            if name not in mistral and not any(fnmatch(name, other) for other in _NOT_WEIGHTS)
        ]
        if present and "sharded" in load_format:  # one file for each rank, which no index lists
            return present
        if present:
            return _of_the_last_save(source, index, present)
    return _gguf_files(source, None) if any(name.endswith(".gguf") for name in source.files) else []


def _matching(source: Source, pattern: str) -> list[str]:
    return sorted(name for name in source.files if "/" not in name and fnmatch(name, pattern))


def _of_the_last_save(source: Source, index: str, present: list[str]) -> list[str]:
    """A folder may keep the index, and even the shards, of an earlier save. Transformers prefers the single file."""
    listed = _listed_in(source, index)
    single = index.removesuffix(".index.json")
    if single in present and single not in listed:
        return [name for name in present if name not in listed and not _SHARD.fullmatch(name)]
    return sorted(listed) if listed & set(present) else _with_all_shards(present)


def _listed_in(source: Source, index: str) -> set[str]:
    weight_map = read_json(source, index).get("weight_map")
    return {str(name) for name in weight_map.values()} if isinstance(weight_map, dict) else set()


def _with_all_shards(names: list[str]) -> list[str]:
    shards = set(names)
    for stem, count, suffix in {match.groups() for match in map(_SHARD.fullmatch, names) if match}:
        if f"{stem}-00000-of-{count}{suffix}" not in shards:  # numbered from 0, the count is ambiguous
            shards |= {f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)}
    return sorted(shards)


def _gguf_files(source: Source, wanted: str | None) -> list[str]:
    by_model: dict[str, list[str]] = {}
    for name in sorted(source.files):
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            by_model.setdefault(_SHARD.sub(r"\g<stem>\g<suffix>", name), []).append(name)
    chosen = [model for model, names in by_model.items() if _is_wanted(wanted, model, names)]
    if len(chosen) == 1:
        return _with_all_shards(by_model[chosen[0]])
    choices = sorted(by_model)
    found = f"{len(chosen)} GGUF files" + (f" that match {quoted(wanted)}" if wanted else "")
    fix = f"Set GGUF_FILE to one of: {', '.join(choices[:30])}." if choices else "Unset GGUF_FILE and LOAD_FORMAT."
    raise Failure(Code.INVALID_CONFIG, f"{source.label} has {found}; exactly one is needed.", fix, {"choices": choices})


def _is_wanted(wanted: str | None, model: str, shards: list[str]) -> bool:
    if wanted is None or wanted in shards:
        return True
    return bool(re.search(rf"(^|[-_./]){re.escape(wanted)}(\.gguf)?$", model, re.IGNORECASE))
