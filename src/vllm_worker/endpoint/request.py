"""What a user asks `deploy` for. None stands for what they have not said."""

from dataclasses import dataclass, field

from vllm_worker.cost.request import PlanRequest
from vllm_worker.endpoint.file import EndpointFile
from vllm_worker.endpoint.variables import Variables


@dataclass(frozen=True)
class Changes:
    """Each sets one thing."""

    image: str | None = None
    min_workers: int | None = None
    max_workers: int | None = None
    idle_timeout: int | None = None
    flashboot: str | None = None
    volume: str | None = None  # an empty one detaches it
    registry: str | None = None  # likewise
    cached_model: bool | None = None
    env: Variables = field(default_factory=dict)
    unset: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeployRequest:
    name: str  # or an id
    changes: Changes = field(default_factory=Changes)
    plan: PlanRequest = field(default_factory=PlanRequest)
    file: EndpointFile | None = None
    has_a_model: bool = False  # to plan for, among the variables of `changes`
