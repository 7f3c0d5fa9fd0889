"""What can help with an error that no rule knows, by the part of vLLM, or the package, that raised it."""

import re

from vllm_worker.config import images
from vllm_worker.engine.diagnosis import remedies as can
from vllm_worker.engine.diagnosis.remedies import CurrentSettings, Remedy
from vllm_worker.engine.diagnosis.suspects import Clues

_MAX_PLACES = 2
_OTHER_ATTENTION = Remedy(
    "set ATTENTION_BACKEND=TRITON_ATTN", lambda now: not now.given.keys() & {"ATTENTION_BACKEND", "ATTENTION_CONFIG"}
)
_TEXT_ONLY = Remedy(
    "set LANGUAGE_MODEL_ONLY=true if you send only text", lambda now: not now.options.get("language_model_only")
)
# Each pattern is sought in a frame, and each remedy has vLLM go around that code.
_WAYS_AROUND = (
    (r"deep_?gemm", can.NO_DEEP_GEMM),
    (r"all_?reduce\w*fusion", can.NO_FUSED_ALL_REDUCE),
    (r"custom_all_reduce", can.NO_CUSTOM_ALL_REDUCE),
    (r"symm_mem", can.NO_SYMMETRIC_MEMORY),
    (r"flashinfer/sampling|topk_topp_sampler", can.NO_FLASHINFER_SAMPLER),
    (r"flashinfer/autotuner", can.NO_AUTOTUNING),
    (r"fused_moe/|flashinfer/fused_moe", can.cure(MOE_BACKEND="triton")),
    (r"attention/(backends|ops)/|flash_attn|flashinfer/(prefill|decode|mla)", _OTHER_ATTENTION),
    (r"multimodal/|image_processing|video_processing|_(vision|visual|image|video|audio|multimodal)\w*$", _TEXT_ONLY),
    (r"block_pool|kv_cache_(manager|coordinator)", can.cure(ENABLE_PREFIX_CACHING="false")),
    (r"async_scheduler", can.cure(ASYNC_SCHEDULING="false")),
    (r"xgrammar", can.cure(STRUCTURED_OUTPUTS_CONFIG='{"backend":"guidance"}')),
    (r"/tokeniz\w+|mistral_common", Remedy("set TOKENIZER_NAME to the original model's repo")),
    (r"inductor|_dynamo/|vllm/compilation/|torch/(fx|cuda/graphs)|cudagraph|capture_model", can.EAGER),
)
_READS_THE_MODELS_FILES = re.compile(
    r"load_weights|weight_loader|_load_\w*(weight|param|module)|process_weights_after_loading|create_weights"
    r"|weight_utils|transformers_utils/config|configuration_\w+\.py|from_pretrained|quantization/\S+ from_config"
)
_SPEAKS_OF_THE_MODELS_FILES = re.compile(
    r"checkpoint|state_dict|size mismatch|config\.json|safetensors|no module or parameter named"
    r"|weights were not initialized|any model weights"
    r"|\w\.\d+\.\w|\.(weight|bias|qweight)\b",  # a tensor's name
    re.IGNORECASE,
)
_CODE_OF_ONE_MODEL = re.compile(r"vllm/(model_executor/)?models/|transformers/models/|transformers_modules/")
_MISSING_PACKAGE = re.compile(
    r"No module named '(\w+)'|pip install (?:-\S+ )*['\"`]?([\w\[\]-]+)|metadata was found for (\S+)"
)
_CLASHING_PACKAGE = re.compile(
    r"cannot import name \S+ from '(\w+)|No module named '(\w+)\.|module '(\w+)[\w.]*' has no attribute"
    r"|-packages/(\w+)\S*: undefined symbol|operator (\w+)::\w+ does not exist"
)
_OF_THE_DRIVER = re.compile(r"libcuda\.so|libnvidia-ml")
# The program that was started is a module too, and is not being imported.
_IMPORTED_MODULE = re.compile(r"-packages/(?!.*(?:entrypoints/|__main__|vllm_worker/))(\w+)\S* <module>")
_MISSING_TOOL = re.compile(
    r"Failed to find C compiler|Python\.h|(Could not find|No such file\W+\w+\W+)\S*(nvcc|ninja|gcc)"
)


def ways_around(clues: Clues, now: CurrentSettings) -> list[str]:
    """Returns those for the innermost frames first."""
    ways = []
    for frame in reversed(clues.frames):
        ways += [way.text for pattern, way in _WAYS_AROUND if re.search(pattern, frame) and way.can_help(now)]
    return list(dict.fromkeys(ways))[:_MAX_PLACES]


def of_the_installation(clues: Clues) -> str | None:
    """Returns the remedy where packages are missing or do not match, which no setting, host or model would mend."""
    if _OF_THE_DRIVER.search(clues.text):
        return None
    clashing = _first_group(_CLASHING_PACKAGE, clues.text)
    if clashing == "vllm" and "vllm_worker/" in "".join(clues.frames[-1:]):
        return f"build the image on vLLM {images.DEFAULT.vllm} or {images.NEXT.vllm}, which this worker knows"
    if clashing:
        return f"install the release of the package {clashing} that this vLLM pins, as the published images have it"
    missing = _first_group(_MISSING_PACKAGE, clues.text)
    if missing:
        return f"add the package {missing} to the image"
    if _MISSING_TOOL.search(clues.text):
        return "add gcc, Python's headers and the CUDA toolkit to the image, as the published images have them"
    imported = _IMPORTED_MODULE.findall(clues.innermost)
    if imported and "[Errno " not in clues.text:
        return f"install the packages that this vLLM pins, as {imported[-1]} fails while it is imported"
    if is_a_failed_import(clues):
        return "install the packages that this vLLM pins, as the published images have them"
    return None


def is_a_failed_import(clues: Clues) -> bool:
    is_of_an_import = clues.exception in ("ImportError", "ModuleNotFoundError") or "shared object file" in clues.text
    return is_of_an_import and not _OF_THE_DRIVER.search(clues.text)


def _first_group(pattern: re.Pattern[str], text: str) -> str | None:
    found = pattern.search(text)
    return found and next(filter(None, found.groups()))


def shows_the_models_files(clues: Clues) -> bool:
    return bool(_READS_THE_MODELS_FILES.search(clues.innermost) or _SPEAKS_OF_THE_MODELS_FILES.search(clues.text))


def shows_the_models_code(clues: Clues) -> bool:
    """Says whether vLLM's or Transformers' code for this one model has raised it."""
    return bool(_CODE_OF_ONE_MODEL.search("".join(clues.frames[-1:])))


def may_be_the_models(clues: Clues) -> bool:
    """With no frames to go by, an error of a lookup is most often code that meets a config which it does not expect."""
    is_of_a_lookup = clues.exception.endswith(("AttributeError", "KeyError"))
    return clues.phase == "weights" or (is_of_a_lookup and not clues.frames)
