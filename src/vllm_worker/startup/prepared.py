"""What the checks before a start have settled."""

import functools
from dataclasses import dataclass, field, replace

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.fit.case import Case
from vllm_worker.fit.verdict import Plan, fallbacks, make_plan


@dataclass(frozen=True)
class Prepared:
    deployment: Deployment
    case: Case
    plan: Plan
    options: Options  # the plan's, with the paths of what is now on disk
    phases: str  # for the log
    was_mended: bool = False
    withheld: tuple[str, ...] = ()  # files that the Hub lists and does not serve
    phase_s: dict[str, float] = field(default_factory=dict)

    def replanned(self, case: Case) -> "Prepared":
        plan = make_plan(case)
        paths = {name: value for name, value in self.options.items() if self.plan.options.get(name) != value}
        return replace(self, case=case, plan=plan, options=plan.options | paths)

    @functools.cached_property
    def fallbacks(self) -> dict[str, Options]:
        return fallbacks(self.case, self.plan)
