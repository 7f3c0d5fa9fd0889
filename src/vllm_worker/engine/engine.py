"""The engine that jobs use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.config.schema import Schema
from vllm_worker.engine.client import Client
from vllm_worker.engine.engine_process import EngineProcess
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.stall import Limits
from vllm_worker.engine.trial import Trial, trial_for
from vllm_worker.failures import Failure, Problem
from vllm_worker.model.parts import Metadata


@dataclass(frozen=True)
class StartReport:
    """What an operator is told of an engine's start."""

    changes: Options = field(default_factory=dict)  # what the worker has set after failures
    phase_s: dict[str, float] = field(default_factory=dict)
    planned_gib: dict[str, float] = field(default_factory=dict)  # by the keys of what its log reader measures
    lost_context_tokens: int = 0  # that those changes have cost
    idle_gpus: int = 0


@dataclass(frozen=True, kw_only=True)
class Engine:
    """A running engine, as jobs and the supervisor see it."""

    process: EngineProcess
    deployment: Deployment
    schema: Schema
    metadata: Metadata
    options: Options  # as vLLM got them
    passed_trial: bool = False  # a first engine gets none
    tools_refusal: Problem | None = None  # why the model could make no call by its own choice
    gpu: str = ""
    report: StartReport = field(default_factory=StartReport)

    @property
    def client(self) -> Client:
        return self.process.client

    @property
    def facts(self) -> Facts:
        return self.process.facts

    @property
    def parses_reasoning(self) -> bool:
        return "reasoning_parser" in self.options

    @property
    def trial(self) -> Trial:
        return trial_for(self.facts, self.deployment.served_names[0])

    async def watch(self, has_work: Callable[[], bool]) -> None:
        await self.process.watch(
            has_work, serving_limits(self.deployment), on_cpu=self.schema.device == "cpu", trial=self.trial
        )

    async def is_down(self) -> bool:
        return await self.process.is_down()

    async def autopsy(self, requests: Sequence[Any] | None = None) -> Failure:
        return await self.process.autopsy(requests)


def serving_limits(deployment: Deployment) -> Limits:
    return Limits.of(deployment.settings.engine_stall_timeout, is_stated="ENGINE_STALL_TIMEOUT" in deployment.env)
