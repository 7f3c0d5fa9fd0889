"""What `deploy` and `rollback` share: the diff, the question, the change, the wait, and the way back."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from vllm_worker.commands import offer_text
from vllm_worker.commands.endpoint_text import difference, settings_table
from vllm_worker.commands.screen import show
from vllm_worker.endpoint import live
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.check import check_token, served_names
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.proposal import Proposal
from vllm_worker.endpoint.rollout import BrokenReleaseError, confirm
from vllm_worker.endpoint.samples import Keys, how_to_call
from vllm_worker.endpoint.settings import Endpoint, differs, differs_only_in_scaling
from vllm_worker.failures import Failure

DIFFERS = 3  # the exit code of --diff; 1 is a failure, and 2 a wrong flag


@dataclass(frozen=True)
class Release:
    only_shows: bool
    is_agreed: bool
    timeout_s: float | None
    keeps_failed: bool
    from_the_shell: frozenset[str] = frozenset()


def release(api: RunPodApi, found: LiveEndpoint | None, proposal: Proposal, how: Release) -> int:
    new = proposal.endpoint
    old = found.endpoint if found else None
    if proposal.model:
        check_token(new, proposal.model, old)
    show(_description(proposal, old, how))
    is_a_change = old is None or differs(old, new)
    if how.only_shows:
        return DIFFERS if is_a_change else 0
    if is_a_change and not (how.is_agreed or _is_confirmed()):
        print("Nothing was changed. --yes skips the question.")
        return 1

    if found is None:
        found = live.create(api, new)
        print(f"Created {found.id}.")
        found = live.with_cached_model(api, found, new.cached_model)
    elif is_a_change:
        found = live.update(api, found, new)
        print(f"Updated {found.id}.")
    if not new.max_workers:
        print("It may have no workers, so it is not checked.")
    elif old and differs_only_in_scaling(old, new):
        print("Only its scaling has changed, so no worker is started to check it.")
    else:
        _wait(api, found, old, how)
    return 0


def _description(proposal: Proposal, old: Endpoint | None, how: Release) -> Iterator[RenderableType]:
    new = proposal.endpoint
    if old is None:
        yield from (f"Create the endpoint {new.name}:\n", settings_table(new, how.from_the_shell), "")
    elif differs(old, new):
        yield from (f"Update the endpoint {old.name}:\n", *difference(old, new, how.from_the_shell))
        yield "\nAll else stays."
    else:
        yield f"The endpoint {old.name} is as asked already."
    yield from proposal.notes

    offer = proposal.offer
    has_another_plan = old is None or (old.env, old.pools, old.image) != (new.env, new.pools, new.image)
    if offer and has_another_plan:
        yield f"For {offer_text.load_line(offer)}: {offer_text.summary(offer)}"
        yield from offer_text.wait_lines(offer, is_queue=new.is_queue) if not new.min_workers else ()
        yield from offer_text.rate_lines(offer)
        yield from offer_text.shortfalls(offer)
    if has_another_plan:
        yield from (note for note in proposal.workers_notes if note not in proposal.notes)


def _is_confirmed() -> bool:
    print("Go ahead? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _wait(api: RunPodApi, released: LiveEndpoint, old: Endpoint | None, how: Release) -> None:
    """Raises Failure, once it has said what has become of the release."""
    new = released.endpoint
    print("Waiting for a worker of this release to answer, which pays for one start.", flush=True)
    try:
        sample = confirm(api, released, how.timeout_s)
    except BrokenReleaseError as broken:
        _after_a_failure(api, released, old, how, broken.cause)
        raise broken.cause from None
    except (Failure, KeyboardInterrupt):
        way_back = f" To go back, run: vllm-worker rollback {released.id}" if old else ""
        print(f"The release stays, as it has not failed. But it has not been seen to work.{way_back}", flush=True)
        raise
    model = next(iter(served_names(new)), "MODEL")
    keys: Keys = "both" if released.own_key else "runpods"
    print(f"\n{how_to_call(sample, released.url, model, keys, has_queue=new.is_queue)}")


def _after_a_failure(
    api: RunPodApi, released: LiveEndpoint, old: Endpoint | None, how: Release, cause: Failure
) -> None:
    if old is None:
        print("The new endpoint does not work. It stays, so that the same command can mend it.", flush=True)
    elif how.keeps_failed or not differs(old, released.endpoint):
        print(f"The release has failed, and stays. To go back, run: vllm-worker rollback {released.id}", flush=True)
    else:
        try:
            live.update(api, live.existing(api, released.id), old)  # RunPod may have lowered its workers meanwhile
        except Failure:
            show([cause.to_text(), f"It could not be taken back. Run: vllm-worker rollback {released.id}"])
            raise
        print("The release has failed, and has been taken back. The endpoint is as it was.", flush=True)
