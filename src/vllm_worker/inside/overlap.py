"""Work that vLLM does before and after EngineCore loads the model, moved into the wait for it."""

import importlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from vllm_worker.inside.patches import AFTER_FORK, BUILD_RENDERER, COPY_TOKENIZER

# The slowest of the app's imports, which vLLM leaves until the engine is up.
APP_MODULES = tuple(
    f"vllm.entrypoints.{name}"
    for name in (
        "serve.instrumentator",
        "serve.lora.api_router",
        "serve.sagemaker.api_router",
        "serve.tokenize.api_router",
        "openai.chat_completion.api_router",
        "openai.completion.api_router",
        "openai.responses.api_router",
        "anthropic.api_router",
    )
)


class Overlap:
    def __init__(self) -> None:
        self._todo: deque[Callable[[], object]] = deque(partial(importlib.import_module, name) for name in APP_MODULES)
        self._thread = threading.Thread(target=self._work)

    @contextmanager
    def while_waiting(self) -> Iterator[None]:
        """Around the building of the engine. What the thread has not done by the end is done, or fails, then."""
        build, after_fork, copy = BUILD_RENDERER.original(), AFTER_FORK.original(), COPY_TOKENIZER.original()

        def build_lazily(renderer: Any, config: Any, tokenizer: Any) -> None:
            later = COPY_TOKENIZER.set_for_now(lambda *args: self._todo.append(partial(copy, *args)))  # in place
            with nullcontext() if config.model_config.is_multimodal_model else later:  # its warm-up uses the tokenizer
                build(renderer, config, tokenizer)

        def start(renderer: Any) -> None:
            after_fork(renderer)
            self._thread.start()

        with BUILD_RENDERER.set_for_now(build_lazily), AFTER_FORK.set_for_now(start):
            yield
        if self._thread.is_alive():
            self._thread.join()
        self._work()

    def _work(self) -> None:
        while self._todo:
            self._todo[0]()
            self._todo.popleft()
