"""What a user asks a plan for. None stands for what they have not said."""

from dataclasses import dataclass, field

from vllm_worker.cost.bill import Scaling


@dataclass(frozen=True)
class GpuRequest:
    name: str | None = None  # of a card or a pool
    memory_gib: float | None = None  # in place of a name
    capability: float | None = None
    count: int | None = None  # for each worker


@dataclass(frozen=True)
class Demand:
    users: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    min_tokens_per_s: float | None = None
    max_first_token_s: float | None = None
    requests_per_day: int | None = None
    hours_per_day: float | None = None

    @property
    def is_stated(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True)
class PlanRequest:
    gpu: GpuRequest = field(default_factory=GpuRequest)
    demand: Demand = field(default_factory=Demand)
    scaling: Scaling = field(default_factory=Scaling)
    max_workers: int | None = None
    checkpoint_gib: float | None = None
