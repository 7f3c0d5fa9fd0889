"""What the checks before a start have settled."""

import functools
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.fit.case import Case
from vllm_worker.fit.verdict import Plan, fallbacks


@dataclass(frozen=True)
class Prepared:
    deployment: Deployment
    case: Case
    plan: Plan
    options: Options  # the plan's, with the paths of what is now on disk
    phases: str  # for the log
    was_mended: bool = False
    withheld: tuple[str, ...] = ()  # files that the Hub lists and does not serve
    headers: dict[str, Any] = field(default_factory=dict)  # of weights that are on their way, by folder
    phase_s: dict[str, float] = field(default_factory=dict)

    @functools.cached_property
    def fallbacks(self) -> dict[str, Options]:
        return fallbacks(self.case, self.plan)
