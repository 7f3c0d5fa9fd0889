"""Whether a start compiles the model, and which CUDA graphs it captures. docs/guides/cold-starts.md has the trade."""

from dataclasses import dataclass
from typing import Literal

from vllm_worker.config.flags import Options
from vllm_worker.plan.memory import batch_limits
from vllm_worker.plan.setup import Parallel, Setup, StoredCache

_OF_COMPILATION = ("enforce_eager", "compilation_config", "optimization_level")
_OF_GRAPH_SIZES = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "speculative_config")
_FUSES_ALL_REDUCE = (9, 10)  # the major capabilities of Hopper and of Blackwell for data centres

_FAST_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]
_DENSE_SIZES = (1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_LEAST_MISSED = (56, 40, 112, 224)
_MOST_GRAPHS = 20


@dataclass(frozen=True)
class Start:
    mode: Literal["fast", "throughput"]
    reason: str
    compiles: bool

    def __str__(self) -> str:
        return f"START_MODE={self.mode}, as {self.reason}."


def choose_start(setup: Setup, options: Options) -> Start:
    """`options` has the worker's choice of GPUs."""
    asked = compilation_settings(setup)
    if asked:
        return Start("throughput", f"{', '.join(asked)} is set", compiles=not setup.options.get("enforce_eager"))
    if setup.start_mode != "auto":
        return Start(setup.start_mode, "that is set", compiles=setup.start_mode == "throughput")
    reason = _why_to_compile(setup, options)
    if reason:
        return Start("throughput", reason, compiles=True)
    return Start("fast", "a serverless worker would pay more for compiling than it gains", compiles=False)


def compilation_settings(setup: Setup) -> list[str]:
    """The user's own word on compiling wins over any mode."""
    return [name.upper() for name in _OF_COMPILATION if setup.options.get(name, False) is not False]


def _why_to_compile(setup: Setup, options: Options) -> str | None:
    if setup.stored_cache:
        return "a compile cache for this plan is stored"
    if not setup.is_serverless:
        return "this is no serverless worker, so it starts seldom"
    if Parallel.of(options).tensor > 1 and int(setup.hardware.capability) in _FUSES_ALL_REDUCE:
        return "on several of these cards, vLLM reports 5% to 20% from a fusion that needs the compiler"
    return None


def compilation_config(setup: Setup, options: Options) -> Options | None:
    if compilation_settings(setup):
        return None
    has_own_sizes = any(name in options for name in _OF_GRAPH_SIZES)
    if choose_start(setup, options).mode == "fast":
        sizes = {} if has_own_sizes else {"cudagraph_capture_sizes": _FAST_SIZES}
        return {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} | sizes
    if has_own_sizes or options.get("performance_mode") == "interactivity":
        return None
    if setup.stored_cache is StoredCache.WITH_VLLMS_GRAPHS:  # the sizes are a part of vLLM's key
        return None
    sequences = batch_limits(options, setup.hardware).sequences
    return {"cudagraph_capture_sizes": graph_sizes(setup.concurrency or sequences, sequences)}


def graph_sizes(concurrency: int, sequences: int) -> list[int]:
    """They are dense up to the jobs that run at once. Above that, only prefills and requests for several choices go."""
    largest = min(2 * sequences, _DENSE_SIZES[-1])  # as in vLLM
    dense_until = next((size for size in _DENSE_SIZES if size >= min(concurrency, sequences)), largest)
    sizes = {size for size in _DENSE_SIZES if size <= largest and (size <= dense_until or size.bit_count() == 1)}
    sizes.add(min(sequences, largest))  # a full batch must not fall between two graphs
    for size in _LEAST_MISSED:
        if len(sizes) > _MOST_GRAPHS and size != sequences:
            sizes.remove(size)
    return sorted(sizes)
