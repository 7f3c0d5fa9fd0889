"""vLLM's own LoRA resolvers compare an adapter's base model with `--model`, which the worker has made a path."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_worker.engine.protocol import MODEL_NAME_VARIABLE
from vllm_worker.inside.patches import LORA_RESOLVER


def install() -> None:
    LORA_RESOLVER.wrap(_get_resolver)


def _get_resolver(get: Callable[..., Any], registry: Any, name: str) -> "_ByName":
    return _ByName(get(registry, name))


@dataclass
class _ByName:
    resolver: Any

    async def resolve_lora(self, model_path: str, lora_name: str) -> Any:
        by_name = await self.resolver.resolve_lora(os.environ[MODEL_NAME_VARIABLE], lora_name)
        return by_name or await self.resolver.resolve_lora(model_path, lora_name)
