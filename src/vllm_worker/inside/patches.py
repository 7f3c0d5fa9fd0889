"""Every place where the worker changes vLLM, or leans on what vLLM does not promise.

Each is checked when the engine is installed and by `check-vllm`. A target that has moved, or that vLLM no longer calls,
would otherwise fail without a sound.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock


@dataclass(frozen=True)
class Patch:
    owner: str  # a module, or module:Class
    name: str
    used_in: str  # a module or a function whose source must still use the name
    why: str
    parameters: tuple[str, ...] = ()  # that the target must still begin with
    on_cpu_only: bool = False
    later: Mapping[str, Any] = field(default_factory=dict)  # the fields that differ in vLLM 0.35

    def original(self) -> Any:
        return getattr(self._holder(), self.name)

    def set(self, value: Any) -> None:
        setattr(self._holder(), self.name, value)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the original, and then its arguments."""
        original = self.original()
        self.set(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def set_for_now(self, value: Any) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(self._holder(), self.name, value)

    def breaches(self) -> Iterator[str]:
        found = list(self._own_breaches())
        if found and (not self.later or any(self._later_variant().breaches())):
            yield from found

    def _later_variant(self) -> "Patch":
        return replace(self, later={}, **self.later)

    def _holder(self) -> Any:
        try:
            holder = pkgutil.resolve_name(self.owner)
            getattr(holder, self.name)
        except (ImportError, AttributeError):
            if not self.later:
                raise
            return self._later_variant()._holder()
        return holder

    def _own_breaches(self) -> Iterator[str]:
        try:
            target = getattr(pkgutil.resolve_name(self.owner), self.name)
            user = inspect.getsource(pkgutil.resolve_name(self.used_in))
        except (ImportError, AttributeError) as error:
            yield f"{self.owner}.{self.name} ({self.why}): {error}"
            return
        if self.name != "__init__" and self.name not in user:
            yield f"{self.used_in} no longer uses {self.name} ({self.why})"
        if self.parameters and tuple(inspect.signature(target).parameters)[: len(self.parameters)] != self.parameters:
            yield f"{self.owner}.{self.name} no longer takes {', '.join(self.parameters)} ({self.why})"


_ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
_OUTPUTS = "vllm.v1.engine.output_processor"
_RENDERER = "vllm.renderers.hf:HfRenderer"
_LOADERS = "vllm.model_executor.model_loader"
_GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"

GENERATE = Patch(
    _ENGINE,
    "generate",
    "vllm.entrypoints.openai.chat_completion.serving",
    "streams are taped, paced and resumed",
    ("self", "prompt", "sampling_params", "request_id"),
)
NEW_REQUEST = Patch(
    f"{_OUTPUTS}:RequestState", "from_new_request", f"{_OUTPUTS}:OutputProcessor", "a request's end is foreseen"
)
PROCESS_OUTPUTS = Patch(
    f"{_OUTPUTS}:OutputProcessor", "process_outputs", _ENGINE, NEW_REQUEST.why, ("self", "engine_core_outputs")
)
PULSE = Patch(_ENGINE, "is_sleeping", "vllm.v1.engine.core", "EngineCore answers it between steps", ("self",))
CREATE_GRAMMAR = Patch(
    _GRAMMARS,
    "_create_grammar",
    f"{_GRAMMARS}.grammar_init",
    "a grammar is resumed and timed",
    ("self", "request"),
    later={"parameters": ("request", "backend")},
)
ADVANCE_GRAMMAR = Patch(
    _GRAMMARS,
    "accept_tokens",
    "vllm.v1.core.sched.scheduler",
    "a resumed grammar takes the tokens so far",
    ("self", "request", "new_token_ids"),
)
SIZE_KV_CACHE = Patch(
    "vllm.v1.engine.core",
    "get_kv_cache_configs",
    "vllm.v1.engine.core:EngineCore",
    "a restart is sized from the measured cache",
    ("vllm_config", "kv_cache_specs", "available_memory"),
    later={"parameters": ("vllm_config", "layer_configs", "available_memory")},
)
BUILD_RENDERER = Patch(
    _RENDERER, "__init__", _RENDERER, "the tokenizer is copied while the model loads", ("self", "config", "tokenizer")
)
COPY_TOKENIZER = Patch(
    "vllm.renderers.hf",
    "maybe_make_thread_pool",
    _RENDERER,
    BUILD_RENDERER.why,
    ("tokenizer",),
    later={"owner": "vllm.renderers.base", "used_in": "vllm.renderers.base"},
)
AFTER_FORK = Patch(
    _RENDERER, "start_mm_warmup_in_background", "vllm.v1.engine.core_client", "threads are safe from here", ("self",)
)
MOST_PROMPTS = Patch(
    "vllm.envs", "VLLM_MAX_COMPLETION_PROMPTS", "vllm.entrypoints.openai.completion.protocol", "MAX_PROMPTS decides"
)
LORA_RESOLVER = Patch(
    "vllm.lora.resolver:_LoRAResolverRegistry",
    "get_resolver",
    "vllm.entrypoints.openai.models.serving",
    "vLLM's own resolvers are told the model's name, not its path",
    ("self", "resolver_name"),
)
INSPECT_MODEL = Patch(
    "vllm.model_executor.models.registry",
    "_run_in_subprocess",
    "vllm.model_executor.models.registry:_LazyRegisteredModel",
    "the registry cache is filled in one process",
    ("fn",),
)
LIST_WEIGHTS = Patch(
    f"{_LOADERS}.default_loader:DefaultModelLoader",
    "_prepare_weights",
    f"{_LOADERS}.default_loader:DefaultModelLoader._get_weights_iterator",
    "the engine waits for the download",
)
CREATE_LOADER = Patch(
    f"{_LOADERS}.base_loader:BaseModelLoader", "__init__", _LOADERS, LIST_WEIGHTS.why, ("self", "load_config")
)
READ_HEADERS = Patch(
    "vllm.transformers_utils.config",
    "_read_safetensors_metadata_in_dir",
    "vllm.transformers_utils.config:get_safetensors_params_metadata",
    LIST_WEIGHTS.why,
    ("local_dir",),
)
PAUSE_COLLECTOR = Patch(
    "vllm.utils.gc_utils", "freeze_gc_for_cudagraph_capture", "vllm.utils.gc_utils", "the imports stay frozen"
)
WATCH_TILELANG = Patch(
    "vllm.utils.jit_monitor", "_setup_tilelang_jit_hook", "vllm.utils.jit_monitor:activate", "TileLang is not imported"
)
START_METHOD = Patch(
    "vllm.envs", "VLLM_WORKER_MULTIPROC_METHOD", "vllm.utils.system_utils", "the CPU forks too", on_cpu_only=True
)
ALLOCATE_KV_CACHE = Patch(
    "vllm.v1.worker.gpu_model_runner",
    "allocate_kv_cache",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
    "the CPU's cache is zeroed on first use",
    on_cpu_only=True,
    later={"owner": "vllm.v1.worker.cpu.attn_utils", "used_in": "vllm.v1.worker.cpu.attn_utils"},
)


def breaches(*, on_cpu: bool) -> Iterator[str]:
    for patch in globals().values():
        if isinstance(patch, Patch) and (on_cpu or not patch.on_cpu_only):
            yield from patch.breaches()
