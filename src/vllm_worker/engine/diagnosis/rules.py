"""The one table from vLLM's, torch's and the Hub's words to a failure's code, its fix and its cures.

The first row that matches wins, so causes stand above the errors that they lead to. A pattern begins where the
exception's message begins. Named groups become details, and can be used in the message and the fix.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from vllm_worker.config.images import NEWER_IMAGE
from vllm_worker.engine.diagnosis import remedies as can
from vllm_worker.engine.diagnosis.remedies import Remedy
from vllm_worker.failures import Cause, Code


@dataclass(frozen=True)
class Rule:
    code: Code
    pattern: re.Pattern[str]
    message: str
    fix: str
    remedies: tuple[Remedy, ...]  # of which the fix is made, for the settings at hand
    cause: Cause


def _rule(code: Code, patterns: list[str], message: str, *fixes: str | Remedy, **facts: Any) -> Rule:
    """The fixes are one sentence, or remedies of which the last always applies."""
    pattern = re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.IGNORECASE)
    cause = replace(Cause(is_explained=True), **facts)
    if len(fixes) == 1 and isinstance(fixes[0], str):
        return Rule(code, pattern, message, fixes[0], (), cause)
    remedies = tuple(Remedy(fix) if isinstance(fix, str) else fix for fix in fixes)
    return Rule(code, pattern, message, can.advice(remedies, can.CurrentSettings()), remedies, cause)


_SMALLER = (can.FP8_WEIGHTS, can.FOUR_BITS, can.LARGER_GPU)
_OTHER_MODEL = f"Use {NEWER_IMAGE}, or set MODEL_NAME to another model."

GPU_OOM = _rule(
    Code.GPU_OUT_OF_MEMORY,
    [
        r"(CUDA|HIP|GPU) out of memory",
        r"CUDA (runtime |driver )?error:? (\d+ )?\(?'?out of memory",
        r"(Triton Error \[CUDA\]:|Cuda failure( \d+)?|CUDA Error:) '?out of memory",
        r"(CUDA error: )?(CUBLAS_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY)",
        r"(torch\.(cuda\.)?)OutOfMemoryError",
        r"Failed to load model - not enough GPU memory",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED at \S*CUDACachingAllocator",  # on a MIG slice
    ],
    "The engine ran out of GPU memory{figures}.",
    can.LOWER_SHARE,
    can.SMALLER_CACHE,
    can.LARGER_GPU,
)
WEIGHTS_OOM = _rule(
    Code.GPU_OUT_OF_MEMORY,
    [],
    "The GPU ran out of memory while the weights loaded{figures}.",
    *_SMALLER,
    phase="weights",
)
HOST_OOM = _rule(
    Code.HOST_OUT_OF_MEMORY,
    [
        r"(Task was killed due to the node running low on memory|\d+ Workers? \(tasks / actors\) killed due to memory)",
        r"(\[enforce fail at alloc_cpu.{0,60})?DefaultCPUAllocator: (can't allocate|not enough) memory",
        r"(\[Errno 12\] |unable to mmap .{0,300})?Cannot allocate memory",
        r"std::bad_alloc|\bMemoryError\b|Unable to allocate [\d.]+ \w+ for an array",
        r"OOMKilled|oom[-_]kill|Out of memory: Killed process",
    ],
    "The engine ran out of the container's RAM.",
    can.FEWER_SEQUENCES,
    can.NO_MEDIA_CACHE,
    can.LESS_OFFLOAD,
    "choose a worker with more RAM",
)
HUNG = _rule(
    Code.ENGINE_HUNG,
    [
        r"Engine iteration timed out",
        r"No heartbeat received from MQLLMEngine",
        r"Watchdog caught collective operation timeout",
        r"RayChannelTimeoutError",
    ],
    "The engine stopped making progress.",
    can.EAGER,
    can.NO_P2P,
    "choose another GPU type",
)
DEAD = _rule(
    Code.ENGINE_DEAD,
    [
        r"died unexpectedly|Engine ?(core|process) (initialization failed|failed to start)",
        r"Engine ?DeadError|Executor failed|Background loop has errored|Engine loop (has died|is not running)",
        r"EngineCore encountered|WorkerProc (initialization )?failed|Worker .{0,40}died",
        r"Segmentation fault|Segfault encountered|core dumped|Fatal Python error",
    ],
    "The engine died{how}.",
    Remedy("report it with the worker's log, from its first error on"),
    is_explained=False,
)
HARDWARE = _rule(
    Code.GPU_FAULT,
    [
        r"(CUDA (driver |runtime )?error:? |Triton Error \[CUDA\]: )?(an )?(uncorrectable (ECC|NVLink) error"
        r"|GPU has fallen off the bus|hardware stack error|invalid access of peer GPU memory over nvlink)",
        r"cudaError(ECC|Nvlink)Uncorrectable|NVRM: Xid",
    ],
    "The GPU's hardware is failing.",
    "Retry: another worker will take it. If workers keep landing on this host, report it to RunPod.",
    hardware=True,
)
NCCL = _rule(
    Code.GPU_FAULT,
    [
        r"NCCL (error|communicator was aborted)|nccl(UnhandledCuda|System|Internal|Remote)Error|DistBackendError",
        r"NCCL WARN Cuda failure",
    ],
    "The GPUs lost contact with each other (NCCL).",
    can.NO_P2P,
    "choose another GPU type",
    hardware=True,
)

MULTICAST = _rule(
    Code.GPU_FAULT,
    [r"nvls\.cc:\d+ NCCL WARN", r"Failed to bind NVLink SHARP"],
    "NVLink's multicast does not work on this host.",
    can.NO_MULTICAST,
    can.NO_P2P,
    "choose another GPU type",
    hardware=True,
)

NO_FUSED_WORKSPACE = _rule(
    Code.GPU_FAULT,
    [r"\bcreate_allreduce_fusion_workspace\b.{0,3000}?Error"],
    "The all-reduce that the compiler fuses with a norm cannot be set up between this host's cards.",
    can.NO_FUSED_ALL_REDUCE,
    "choose another GPU type",
)

FORKED_TOO_LATE = _rule(
    Code.GPU_UNAVAILABLE,
    [r"Cannot re-initialize CUDA in forked subprocess"],
    "A process that was forked could not use the GPU.",
    "Set VLLM_WORKER_MULTIPROC_METHOD=spawn, or with this worker ENGINE_FEATURES=-fork.",
    feature="fork",
)

RULES = (
    # A full /dev/shm reads like a full disk, and NCCL reports it as a fault of its own.
    _rule(
        Code.HOST_OUT_OF_MEMORY,
        [
            r"Error while (creating|attaching to) shared memory segment|failed to extend /dev/shm"
            r"|insufficient shared memory",
            r"unable to (write to file|allocate shared memory).{0,20}</torch_|No space left on device.{0,20}/dev/shm",
            r"Insufficient space in /dev/shm|Bus error",
        ],
        "Shared memory (/dev/shm) is too small.",
        can.NO_SHM,
        "with Docker pass --shm-size=8g",
    ),
    _rule(
        Code.DISK_FULL,
        [r"(\[Errno (28|122)\] )?(No space left on device|Disk quota exceeded)"],
        "The disk is full.",
        "Enlarge the container disk, or attach a network volume and set BASE_PATH=/runpod-volume.",
    ),
    _rule(
        Code.GPU_UNAVAILABLE,
        [r"Free memory on device \S* ?\((?P<free_gib>[\d.]+)/(?P<total_gib>[\d.]+) GiB\) on startup is less"],
        "Only {free_gib} of the GPU's {total_gib} GiB were free at start.",
        "Retry on another worker, or set GPU_MEMORY_UTILIZATION={free_share}.",
    ),
    _rule(
        Code.GPU_UNAVAILABLE,
        [
            r"Error in memory profiling",
            r"(CUDA error: )?(all )?CUDA-capable devices?(\(s\))? (is/are|are|is) busy or unavailable",
        ],
        "Another process is using the GPU.",
        "Retry on another worker.",
    ),
    _rule(
        Code.CONTEXT_DOES_NOT_FIT,
        [
            r"max seq len \((?P<max_model_len>\d+)\).{0,250}?"
            r"(estimated maximum model length is |stored in KV cache \()(?P<longest>\d+)",
        ],
        "The KV cache holds {longest} tokens, less than the context of {max_model_len}.",
        "set MAX_MODEL_LEN={longest}",
        can.FP8_CACHE,
        can.LARGER_GPU,
    ),
    _rule(
        Code.CONTEXT_DOES_NOT_FIT,
        [
            r"User-specified max_model_len \((?P<max_model_len>\d+)\) is greater than the derived max_model_len "
            r"\(\w+=(?P<longest>\d+)",
        ],
        "MAX_MODEL_LEN is {max_model_len}, but the model's own limit is {longest} tokens.",
        "Set MAX_MODEL_LEN={longest} or auto.",
    ),
    _rule(
        Code.CONTEXT_DOES_NOT_FIT,
        [
            r"To serve at least one request with",
            r"KV cache is needed, which is larger",
            r"max seq len \(\d+\) is larger",
        ],
        "The KV cache cannot hold one request of the full context.",
        can.AUTO_CONTEXT,
        can.FP8_CACHE,
        can.LARGER_GPU,
    ),
    _rule(
        Code.MODEL_DOES_NOT_FIT,
        [r"No available memory for the cache blocks", r"Cannot auto-fit max_model_len"],
        "The weights leave no memory for the KV cache.",
        can.HIGHER_SHARE,
        *_SMALLER,
    ),
    _rule(
        Code.MODEL_DOES_NOT_FIT,
        [r"Available memory on node .{0,80} is less than"],
        "The machine has less free RAM than vLLM was told to use.",
        "Set VLLM_CPU_KVCACHE_SPACE=1, and unset GPU_MEMORY_UTILIZATION.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"max_num_seqs \(\d+\) exceeds available Mamba cache blocks \((?P<blocks>\d+)\)"],
        "The cache has state for only {blocks} sequences of this hybrid model.",
        can.SEQUENCES_THAT_FIT,
        can.LARGER_GPU,
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"(max_tokens_per_mm_item|align mode, block_size) \((?P<tokens>\d+)\) "
            r"(is larger than|must be <=) max_num_batched_tokens"
        ],
        "One step of this model must hold {tokens} tokens.",
        can.STEP_THAT_HOLDS_IT,
    ),
    HARDWARE,
    GPU_OOM,
    HOST_OOM,
    _rule(
        Code.ENGINE_DEAD,
        [
            r"(Error in function 'aligned_alloc' at \S{1,300} )?(Buffer overflow when allocating|Failed to allocate) "
            r"memory for \w+ with size (?P<wanted_bytes>\d{1,12})"
        ],
        "FlashInfer's workspace is too small for this model.",
        can.LARGER_WORKSPACE,
        can.FEWER_SEQUENCES,
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"Failed: Cuda error \S*custom_all_reduce\S* '(invalid|peer access|operation not)"],
        "vLLM's custom all-reduce does not work on these cards, or with PyTorch's expandable_segments.",
        can.NO_CUSTOM_ALL_REDUCE,
        "take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF",
    ),
    _rule(
        Code.GPU_FAULT,
        [r"(symm_mem\.|_SymmetricMemory\.|__init__ )rendezvous\b.{0,600}CUDA driver error"],
        "The GPUs cannot share memory on this host.",
        can.NO_SYMMETRIC_MEMORY,
        can.NO_P2P,
        "choose another GPU type",
    ),
    _rule(
        Code.QUANTIZATION_MISMATCH,
        [r"Assertion error \(\S*(deep_?gemm|csrc/(apis|jit))", r"DeepGEMM backend is (not |un)available"],
        "DeepGEMM's kernels do not run this checkpoint on this GPU.",
        can.NO_DEEP_GEMM,
        "set MODEL_NAME to another checkpoint",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"(FP8|bfloat16) KV cache is not supported|Unsupported (kv.?cache.dtype|data type of kv cache)"],
        "The model's attention back end does not take this type of KV cache on this GPU.",
        "Unset KV_CACHE_DTYPE, or choose a newer GPU.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"Unsupported speculative method|validation errors? for SpeculativeConfig",
            r"(Speculative decoding|Eagle3?|MTP) (is not|is only|does not) support",
            r"does not support (EAGLE3?|speculative decoding)",
        ],
        "vLLM cannot speculate in this way with this model.",
        "Unset SPECULATIVE_CONFIG, or correct it.",
    ),
    _rule(
        Code.UNSUPPORTED_MODEL,
        [r"GGUF model with architecture \S+ is not supported|Unknown gguf model_type"],
        "vLLM cannot load this architecture from a GGUF file.",
        "Set MODEL_NAME to an AWQ, GPTQ or FP8 checkpoint of the model.",
    ),
    _rule(
        Code.MODEL_GATED,
        [
            r"GatedRepoError|(Cannot access|You are trying to access a) gated repo|enable access to public gated",
            r"Access to model \S+ is restricted|Your request to access model|403 Client Error.{0,200}/resolve/",
        ],
        "The model is gated, and HF_TOKEN gives no access to it.",
        "Accept its terms on the Hub, and set HF_TOKEN to a token of that account that can read gated repos.",
    ),
    _rule(
        Code.REVISION_NOT_FOUND,
        [r"Revision ?Not ?Found", r"is not a valid git identifier", r"Invalid rev id"],
        "The repo has no such revision.",
        "Set MODEL_REVISION to one of its branches, tags or commits.",
    ),
    _rule(
        Code.MODEL_NOT_FOUND,
        [
            r"Invalid repository ID or local directory|Repository ?Not ?Found|HFValidationError|Repo id must",
            r"is not a local folder and is not a valid model identifier|Incorrect path_or_model_id",
        ],
        "The model was not found.",
        "Check the spelling of MODEL_NAME. For a private repo, set HF_TOKEN.",
    ),
    _rule(
        Code.QUANTIZATION_MISMATCH,
        [
            r"Quantization method specified in the model config \((?P<checkpoint>[\w-]*)\) does not match"
            r".{0,100}?\((?P<requested>[\w-]*)\)"
        ],
        "QUANTIZATION is {requested}, but the checkpoint is quantized with {checkpoint}.",
        "Unset QUANTIZATION: the method is read from the checkpoint.",
    ),
    _rule(
        Code.QUANTIZATION_MISMATCH,
        [
            r"quantization.{0,80}not supported for.{0,8}the current GPU",
            r"type fp8e4nv not supported in this architecture",
        ],
        "This GPU is too old for the quantization method.",
        "Choose a newer GPU, or set MODEL_NAME to an AWQ or GPTQ checkpoint.",
    ),
    _rule(
        Code.QUANTIZATION_MISMATCH,
        [
            r"Cannot find the config file for|Unknown quantization method|quantization is currently not supported in",
            r"is not supported for quantization method|Quantization method specified in the model config",
            r"The quantization method .{0,40}is deprecated",
        ],
        "vLLM cannot use this quantization method with this checkpoint.",
        can.NO_QUANTIZATION,
        can.AUTO_DTYPE,
        "set MODEL_NAME to another AWQ, GPTQ or FP8 checkpoint",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"contains custom code which must be executed",
            r"requires you to execute the \w+ file",
            r"trust_remote_code=True`? (in|to|if)",
        ],
        "The model loads only with the Python code in its repo.",
        "If you trust that code, set TRUST_REMOTE_CODE=true.",
    ),
    _rule(
        Code.UNSUPPORTED_MODEL,
        [
            r"Transformers does not recognize this architecture|No model architectures are specified",
            r"Model architectures? .{0,200}?(are not supported|failed to be inspected"
            r"|was supported in vLLM until|is not supported)",
            r"has no vLLM implementation|implementation of \S+ is not compatible with vLLM",
            r"Unrecognized (model in|configuration class)|does not appear to have a file named config\.json",
            r"does not dispatch through the Transformers attention interface",
        ],
        "This vLLM cannot load the model's architecture.",
        _OTHER_MODEL,
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"only supports modules_to_save being None|is unsupported LoRA weight|Call to add_lora method failed",
            r"expected target modules in|does not (yet )?support DoRA|does not support LoRA|Loading lora \S+ failed",
        ],
        "vLLM cannot load an adapter.",
        "Take it out of LORA_MODULES, or merge it into its model and set MODEL_NAME to the result.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"could not locate .{0,40}tokens? in the tokenizer"],
        "The model's vocabulary lacks the tokens of a parser.",
        "Set REASONING_PARSER and TOOL_CALL_PARSER to auto.",
        options=frozenset(("reasoning_parser", "tool_call_parser")),
    ),
    _rule(
        Code.UNSUPPORTED_MODEL,
        [r"SafetensorError|Error while deserializing header"],
        "A weight file is damaged.",
        "Delete the copy of MODEL_NAME from the volume, so that it is downloaded again.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"Bfloat16 is only supported on GPUs with compute capability"],
        "This GPU has no bfloat16.",
        "Set DTYPE=float16.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"The model type \S+ does not support float16"],
        "This model does not run in float16.",
        "Set DTYPE=auto.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"must be divisible by tensor parallel size|is not divisible by (\d|weight quantization block|min_thread)",
            r"(in|out)put size is not aligned with the quantized weight shape",
        ],
        "The model does not divide over this number of GPUs.",
        can.FEWER_GPUS,
        "unset TENSOR_PARALLEL_SIZE and set USE_ALL_GPUS=false",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"Cannot provide a placement group|number of required \w+ exceeds the total number of available",
            r"World size \(\d+\) is larger than the number of available GPUs|invalid device ordinal",
            r"local rank \d+ is out of bounds|is (greater|larger) than the number of available GPUs",
        ],
        "The parallel sizes ask for more GPUs than the worker has.",
        "Unset TENSOR_PARALLEL_SIZE and PIPELINE_PARALLEL_SIZE, or give the worker more GPUs.",
    ),
    _rule(
        Code.GPU_UNAVAILABLE,
        [r"forward compatibility was attempted|system has unsupported display driver|Driver/library version mismatch"],
        "The driver's library in the container does not match the host's driver.",
        "Retry on another worker. If all fail, unset VLLM_ENABLE_CUDA_COMPATIBILITY, take /usr/local/cuda/compat off "
        "LD_LIBRARY_PATH, and allow only the image's CUDA version and later on the endpoint.",
    ),
    _rule(
        Code.GPU_UNAVAILABLE,
        [
            r"CUDA driver version is insufficient|NVIDIA driver on your system is too old",
            r"(CUDA error: )?(no kernel image is available|the provided PTX was compiled with an unsupported)",
            r"unsatisfied condition: cuda",
            r"is not compatible with the current PyTorch installation",
        ],
        "The host's driver or GPU does not match this image's CUDA.",
        "Allow only the image's CUDA version and later on the endpoint, or use the image tagged -cu129.",
    ),
    _rule(
        Code.GPU_UNAVAILABLE,
        [
            r"Failed to infer device type|No CUDA GPUs are available|Found no NVIDIA driver|no CUDA-capable device",
            r"libcuda\.so\S* cannot open|Unexpected error from cudaGetDeviceCount|CUDA (unknown error"
            r"|driver initialization failed)",
            r"NVMLError_\w+|Device string must not be empty",
        ],
        "vLLM found no usable GPU.",
        "Retry on another worker. With Docker, pass --gpus all, and check CUDA_VISIBLE_DEVICES.",
    ),
    FORKED_TOO_LATE,
    NO_FUSED_WORKSPACE,
    _rule(
        Code.ENGINE_HUNG,
        [r"RPC call to \w+ timed out"],
        "A step of the engine took longer than vLLM allows.",
        can.LONGER_STEPS,
        can.NO_P2P,
        "choose another GPU type",
    ),
    HUNG,
    MULTICAST,
    NCCL,
    _rule(
        Code.GPU_FAULT,
        [
            r"CUDA (driver |runtime )?error|Triton Error \[CUDA\]|CU(BLAS|DNN|SOLVER)_STATUS_\w+|cuDNN error"
            r"|Failed: Cuda error",
            r"(an )?illegal memory access|device-side assert",
        ],
        "The GPU reported a CUDA fault.",
        can.EAGER,
        "choose another GPU type",
    ),
    # These go by the frames, as the exception itself can be any.
    _rule(
        Code.ENGINE_DEAD,
        [r"\b(flashinfer_sample|get_sampling_module)\b.{0,3000}?(Error|Ninja build failed)"],
        "FlashInfer's sampler does not build or run here.",
        can.NO_FLASHINFER_SAMPLER,
        "choose another GPU type",
    ),
    _rule(
        Code.ENGINE_DEAD,
        [r"\b(call_trtllm_fused_allreduce_norm|trtllm_allreduce_fusion)\b.{0,3000}?Error"],
        "The all-reduce that the compiler fuses with a norm does not work on these cards.",
        can.NO_FUSED_ALL_REDUCE,
        "choose another GPU type",
    ),
    _rule(
        Code.ENGINE_DEAD,
        [r"\bflashinfer_autotune\b(?!_).{0,6000}?Error"],
        "FlashInfer failed while it tuned its kernels.",
        can.NO_AUTOTUNING,
        "choose another GPU type",
    ),
    _rule(
        Code.DOWNLOAD_FAILED,
        [
            r"File reconstruction error|Data processing error: (CAS|Reqwest|Request)",
            r"Max retries exceeded with url|HTTPSConnectionPool\(|We couldn't connect to|LocalEntryNotFoundError",
            r"(429|5\d\d) (Client|Server) Error|429 Too Many Requests|(Client|Server) error '(429|5\d\d)",
            r"ChunkedEncodingError|IncompleteRead|Temporary failure in name resolution|CAS service error",
            r"http(x|core)2?\.(Connect|Read|RemoteProtocol)(Error|Timeout)|Consistency check failed"
            r"|(Error|error occurred) while downloading",
        ],
        "A download from the Hub failed.",
        "Retry later. A network volume or a baked image lets workers start without the Hub.",
    ),
    _rule(
        Code.STARTUP_TIMEOUT,
        [
            r"Timed out waiting for engines? ",
            r"vLLM did not become healthy within",
            r"Did not receive response from front-end",
        ],
        "The engine did not start in time.",
        "Retry, or set VLLM_STARTUP_TIMEOUT=1800 and VLLM_ENGINE_READY_TIMEOUT_S=1800.",
    ),
    _rule(
        Code.INVALID_CONFIG,
        [r"error: argument --(?P<flag>[\w-]+)\S*: (?P<reason>.{1,200})"],
        "vLLM refused {variable}: {reason}.",
        "Correct {variable}, or unset it.",
        is_in_vllms_words=True,
    ),
    _rule(
        Code.INVALID_CONFIG,
        [
            r"(?P<reason>(\d+ validation errors? for \w+(Config|Args)|error: (unrecognized arguments|ambiguous option)"
            r"|invalid (tool call|reasoning) parser|Error: --[\w-]+ (requires|must)|Selected backend \S+ is not valid"
            r"|No valid attention backend found|LoRA rank \d+ is greater)((?! \[type=| Traceback).){0,300})"
        ],
        "vLLM refused the settings: {reason}",
        "Correct the variable that the message names, or unset it.",
        is_in_vllms_words=True,
    ),
    _rule(
        Code.ENGINE_DEAD,
        [
            r"Expected tensors only, but got|corrupted compilation artifact|Bytes object is corrupted",
            r"failed to get the hash of the compiled graph",
            r"(torch_compile_cache|inductor_cache)/\S+\.py\", line.{0,300}?(too many|not enough) values to unpack",
        ],
        "The compile cache is stale or damaged.",
        "delete the folder vllm-cache from the volume",
        can.NO_COMPILE_CACHE,
    ),
    _rule(
        Code.ENGINE_DEAD,
        [r"\b(InductorError|BackendCompilerFailed|InternalTorchDynamoError): (?!.{0,200}\[Errno )"],
        "torch.compile cannot compile this model here.",
        can.NO_COMPILER,
        "report it with the worker's log",
    ),
    _rule(
        Code.ENGINE_HUNG,
        [r"(No available shared memory broadcast block found.{0,400}?){3}(?!.{0,2000}Error)"],
        "The engine's processes kept waiting for each other.",
        can.NO_P2P,
        "choose another GPU type",
    ),
    DEAD,
)
