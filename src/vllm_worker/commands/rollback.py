"""`vllm-worker rollback`: back to the release before, with the diff, the question and the wait of `deploy`."""

from argparse import Namespace

from vllm_worker.commands.releasing import ask_and_release
from vllm_worker.cost.market import Market
from vllm_worker.endpoint import history, live
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.changes import with_changes
from vllm_worker.endpoint.drafts import Draft
from vllm_worker.endpoint.proposal import completed
from vllm_worker.endpoint.request import Changes, DeployRequest


def run(args: Namespace) -> int:
    request = DeployRequest(args.name, Changes(max_workers=args.max_workers))
    with RunPodApi() as api:
        found = live.existing(api, request.name)
        releases = api.releases(found.id, history.RELEASES_READ)
        earlier = with_changes(history.before(releases, found.described), request.changes)
        proposal = completed(Draft(earlier), request, found.endpoint, Market(), api)
        # If this one fails too, the release that was just given up is no better.
        return ask_and_release(api, found, proposal, args, keeps_failed=True)
