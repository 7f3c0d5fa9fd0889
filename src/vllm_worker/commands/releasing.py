"""What `deploy` and `rollback` share: the diff, the question, and how to call the endpoint."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from rich.console import RenderableType

from vllm_worker.commands import offer_text
from vllm_worker.commands.endpoint_text import difference, settings_table
from vllm_worker.commands.screen import say, show
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.check import served_names
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.proposal import Proposal
from vllm_worker.endpoint.release import Release
from vllm_worker.endpoint.samples import Keys, how_to_call

DIFFERS = 3  # the exit code of --diff; 1 is a failure, and 2 a wrong flag


def ask_and_release(
    api: RunPodApi, found: LiveEndpoint | None, proposal: Proposal, args: Namespace, *, keeps_failed: bool
) -> int:
    release = Release.of(proposal, found)
    show(_description(release, proposal))
    if args.diff:
        return DIFFERS if release.is_a_change else 0
    if release.is_a_change and not (args.yes or _is_confirmed()):
        say("Nothing was changed. --yes skips the question.")
        return 1

    released = release.send(api, say)
    sample = release.prove(api, released, say, timeout_s=args.timeout, keeps_failed=keeps_failed)
    if sample:
        model = next(iter(served_names(released.endpoint)), "MODEL")
        keys: Keys = "both" if released.own_key else "runpods"
        say(f"\n{how_to_call(sample, released.url, model, keys, has_queue=release.new.is_queue)}")
    return 0


def _description(release: Release, proposal: Proposal) -> Iterator[RenderableType]:
    old = release.old
    new = release.new
    if old is None:
        yield from (f"Create the endpoint {new.name}:\n", settings_table(new), "")
    elif release.is_a_change:
        yield from (f"Update the endpoint {old.name}:\n", *difference(old, new), "\nAll else stays.")
    else:
        yield f"The endpoint {old.name} is as asked already."
    if release.is_a_change:
        yield from (f"The token is stored as RunPod's secret {name}." for name in release.secrets)
    has_another_model = old is not None and _model_of(old.settings) != _model_of(new.settings)
    if release.found and has_another_model and not release.found.knows_its_cached_model:
        yield (
            "RunPod's GraphQL API does not answer, so a cached model cannot be read or changed from here. "
            "If the endpoint has one, it is still the old model: change it in RunPod's console."
        )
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


def _model_of(settings: dict[str, str]) -> tuple[str | None, str | None]:
    return settings.get("MODEL_NAME"), settings.get("MODEL_REVISION")


def _is_confirmed() -> bool:
    print("Go ahead? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
