"""A release, from a proposal to a worker that has answered, with the way back if it fails."""

from dataclasses import dataclass

from vllm_worker.endpoint import live, reach
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.proposal import Proposal
from vllm_worker.endpoint.rollout import BrokenReleaseError, confirm
from vllm_worker.endpoint.samples import Sample
from vllm_worker.endpoint.settings import Endpoint, differs, differs_only_in_scaling
from vllm_worker.endpoint.smoke import Say
from vllm_worker.failures import Failure


@dataclass(frozen=True)
class Release:
    found: LiveEndpoint | None
    new: Endpoint
    secrets: dict[str, str]  # to make on RunPod, by name

    @classmethod
    def of(cls, proposal: Proposal, found: LiveEndpoint | None) -> "Release":
        """Raises Failure if its workers would lack a token."""
        old = found.endpoint if found else None
        if proposal.model:
            reach.check_token(proposal.endpoint, proposal.model, old)
        return cls(found, *reach.with_the_token_as_a_secret(proposal.endpoint, old))

    @property
    def old(self) -> Endpoint | None:
        return self.found.endpoint if self.found else None

    @property
    def is_a_change(self) -> bool:
        return self.old is None or differs(self.old, self.new)

    def send(self, api: RunPodApi, say: Say) -> LiveEndpoint:
        if self.found and not self.is_a_change:
            return self.found
        for name, value in self.secrets.items():
            api.make_secret(name, value)
        if self.found:
            updated = live.update(api, self.found, self.new)
            say(f"Updated {updated.id}.")
            return updated
        created = live.create(api, self.new)
        say(f"Created {created.id}.")
        return live.with_cached_model(api, created, self.new)

    def prove(
        self, api: RunPodApi, released: LiveEndpoint, say: Say, *, timeout_s: float | None, keeps_failed: bool
    ) -> Sample | None:
        """Returns None if no worker need be started. Raises Failure, once it has said what became of the release."""
        if not self.new.max_workers:
            say("It may have no workers, so it is not checked.")
            return None
        if self.old and differs_only_in_scaling(self.old, self.new):
            say("Only its scaling has changed, so no worker is started to check it.")
            return None
        say("Waiting for a worker of this release to answer, which pays for one start.")
        try:
            return confirm(api, released, timeout_s, say)
        except BrokenReleaseError as broken:
            self._after_a_failure(api, released, say, broken.cause, keeps_failed)
            raise broken.cause from None
        except (Failure, KeyboardInterrupt):
            way_back = f" To go back, run: vllm-worker rollback {released.id}" if self.old else ""
            say(f"The release stays, as it has not failed. But it has not been seen to work.{way_back}")
            raise

    def _after_a_failure(
        self, api: RunPodApi, released: LiveEndpoint, say: Say, cause: Failure, keeps_failed: bool
    ) -> None:
        old = self.old
        if old is None:
            say("The new endpoint does not work. It stays, so that the same command can mend it.")
            return
        if keeps_failed or not self.is_a_change:
            say(f"The release has failed, and stays. To go back, run: vllm-worker rollback {released.id}")
            return
        try:
            live.update(api, live.existing(api, released.id), old)  # RunPod may have lowered its workers meanwhile
        except Failure:
            say(f"{cause.to_text()}\nIt could not be taken back. Run: vllm-worker rollback {released.id}")
            raise
        say("The release has failed, and has been taken back. The endpoint is as it was.")
