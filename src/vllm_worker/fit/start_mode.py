"""Whether a start compiles the model, and which CUDA graphs it captures. docs/guides/cold-starts.md has the trade."""

from dataclasses import dataclass
from typing import Literal

from vllm_worker.config.flags import Options
from vllm_worker.fit import variants
from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.memory import batch_limits

NO_COMPILER = 0  # vLLM's compilation mode

_COMPILATION_OPTIONS = ("enforce_eager", "compilation_config", "optimization_level")
_GRAPH_SIZE_OPTIONS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "speculative_config")
_CHOSEN_FOR_SEVERAL_CARDS = ("tensor_parallel_size", "enable_expert_parallel")
_FUSES_ALL_REDUCE = (9, 10)  # the major capabilities of Hopper and of Blackwell for data centres

# A step is padded to the next size. That is free while it only waits for the weights, so small ones lie further apart.
_FAST_SIZES = [1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512]


@dataclass(frozen=True)
class Start:
    mode: Literal["fast", "throughput"]
    reason: str
    compiles: bool

    def __str__(self) -> str:
        return f"START_MODE={self.mode}, as {self.reason}."


def choose_start(case: Case, options: Options) -> Start:
    """`options` has the worker's choice of GPUs."""
    asked = compilation_settings(case)
    if asked:
        return Start("throughput", f"{', '.join(asked)} is set", compiles=not case.options.get("enforce_eager"))
    if variants.is_never_compiled(case):
        return Start("throughput", "vLLM itself does not compile this model", compiles=False)
    if case.start_mode != "auto":
        return Start(case.start_mode, "that is set", compiles=case.start_mode == "throughput")
    reason = _why_to_compile(case, options)
    if reason:
        return Start("throughput", reason, compiles=True)
    return Start("fast", "a serverless worker would pay more for compiling than it gains", compiles=False)


def compilation_settings(case: Case) -> list[str]:
    """The user's own word on compiling wins over any mode."""
    return [name.upper() for name in _COMPILATION_OPTIONS if case.options.get(name, False) is not False]


def rests_on_fused_norm(case: Case, options: Options) -> bool:
    """Says whether the worker may skip the compiler only while that feature is on."""
    found = variants.measured(_on_its_cards(case, options))
    return case.start_mode == "auto" and found is not None and found.needs_fused_norm


def _why_to_compile(case: Case, options: Options) -> str | None:
    if case.has_stored_cache:
        return "a compile cache for this plan is stored"
    if case.download_hides_the_compile:
        return "it was compiled during the download"
    if not case.is_serverless:
        return "this is no serverless worker, so it starts seldom"
    if case.never_stops:
        return "an active worker starts seldom"
    if _can_fuse_all_reduce(case, options):
        return "on several of these cards, vLLM reports 5% to 20% from a fusion that needs the compiler"

    found = variants.measured(_on_its_cards(case, options))
    if found is None:
        return "nobody has measured this kind of model, with these settings and cards, without the compiler"
    if found.launch_ratio > variants.MAX_LAUNCH_RATIO:
        return f"this kind of model launches {found.launch_ratio:g} times the kernels without the compiler"
    if found.needs_fused_norm and not case.has_fused_norm:
        return "this model needs the compiler while the feature fused_norm is off"
    return None


def _on_its_cards(case: Case, options: Options) -> Case:
    return case.with_options({name: options[name] for name in _CHOSEN_FOR_SEVERAL_CARDS if name in options})


def _can_fuse_all_reduce(case: Case, options: Options) -> bool:
    return Parallel.of(options).tensor > 1 and int(case.hardware.capability) in _FUSES_ALL_REDUCE


def fuses_all_reduce(case: Case, options: Options) -> bool:
    """Says whether vLLM does so with these options."""
    config = options.get("compilation_config", {})
    compiles = config.get("mode") != NO_COMPILER and not options.get("enforce_eager")
    passes = config.get("pass_config")
    is_off = isinstance(passes, dict) and passes.get("fuse_allreduce_rms") is False
    return compiles and not is_off and _can_fuse_all_reduce(case, options)


def compilation_config(case: Case, options: Options) -> Options | None:
    """Returns None where vLLM's own default stands."""
    if choose_start(case, options).mode != "fast":
        return None
    config: Options = {"mode": NO_COMPILER, "cudagraph_mode": "FULL_AND_PIECEWISE"}
    has_its_own_sizes = any(name in options for name in _GRAPH_SIZE_OPTIONS)
    if not has_its_own_sizes and options.get("performance_mode") != "interactivity":
        full_batch = min(batch_limits(options, case.hardware).sequences, _FAST_SIZES[-1])
        config |= sizes_config(sorted({*_FAST_SIZES, full_batch}), case, options)
    return config


def sizes_config(sizes: list[int], case: Case, options: Options) -> Options:
    """Returns the keys of a compilation config that make this vLLM capture graphs of these sizes."""
    if not case.schema.splits_graph_sizes:
        return {"cudagraph_capture_sizes": sizes}
    batch = batch_limits(options, case.hardware)
    return {
        "prefill_cudagraph_capture_token_sizes": [size for size in sizes if size <= batch.tokens],
        "decode_cudagraph_capture_request_sizes": sorted({min(size, batch.sequences) for size in sizes}),
    }


def is_fast(case: Case, options: Options) -> bool:
    """Says whether these options hold the worker's own choice not to compile."""
    is_ours = "compilation_config" not in case.options
    return is_ours and options.get("compilation_config", {}).get("mode") == NO_COMPILER
