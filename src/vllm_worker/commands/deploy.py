"""`vllm-worker deploy`: makes an endpoint or changes one, shows what changes first, and waits until it answers."""

import contextlib
import json
import os
from argparse import Namespace
from pathlib import Path

from vllm_worker.commands import flags
from vllm_worker.commands.releasing import Release, release
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import unquote
from vllm_worker.endpoint import file, live
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.proposal import Proposal, propose
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.settings import Endpoint, endpoint_name, to_create, to_update, without_secrets
from vllm_worker.endpoint.variables import current, for_planning
from vllm_worker.failures import invalid_request
from vllm_worker.logs import redact

_OVERRIDE_A_FILE = ("name", "image", "env", "unset", "cached_model")
_SET_NOTHING = ("command", "file", "yes", "diff", "dry_run", "timeout", "keep_failed", "live_prices")


def run(args: Namespace) -> int:
    request = _from_a_file(args) if args.file else _from_flags(args)
    image = request.changes.image or (request.file.endpoint.image if request.file else "")
    # With no image, the command leans on an endpoint that exists. Otherwise, printing needs no key.
    if (args.write or (args.dry_run and image)) and not request.has_only_changes:
        return _only_print(args, propose(request, None, flags.market(args, image), None), None)

    with RunPodApi() as api:
        found = live.find(api, request.name)
        old = found.endpoint if found else None
        if request.settings and not (old or image):
            raise invalid_request("A new endpoint needs the worker's image.", "Pass --image REGISTRY/NAME:TAG.")
        proposal = propose(request, old, flags.market(args, image or (old.image if old else "")), api)
        if args.dry_run or args.write:
            return _only_print(args, proposal, old)
        how = Release(args.diff, args.yes, args.timeout, args.keep_failed, request.from_the_shell)
        return release(api, found, proposal, how)


def _from_a_file(args: Namespace) -> DeployRequest:
    for name, value in vars(args).items():
        if value not in (None, []) and name not in (*_OVERRIDE_A_FILE, *_SET_NOTHING):
            flag = "A model" if name == "model" else f"--{name.replace('_', '-')}"
            fix = "Put it in the file. --name, --image, --env and --unset can override that."
            raise invalid_request(f"{flag} cannot go with --file, which holds all of the endpoint.", fix)
    name = unquote(args.name or "")
    overridden = [key for key, value in (("name", name), ("image", args.image)) if value]
    read = file.read(Path(unquote(args.file)), overridden)
    return DeployRequest(name or read.endpoint.name, flags.changes(args), file=read)


def _from_flags(args: Namespace) -> DeployRequest:
    settings = flags.all_settings(args)
    model = all_variables(for_planning(settings)).get("MODEL_NAME")
    if not (model or unquote(args.name or "")):
        fix = "Pass a model to deploy, --name to change an endpoint, or --file."
        raise invalid_request("No model is named, in the command or in MODEL_NAME, and no endpoint.", fix)
    if not model:
        return DeployRequest(unquote(args.name), flags.changes(args), flags.plan_request(args))

    with contextlib.suppress(ValueError):  # the plan reports it
        model = parse_reference(model, "MODEL_NAME").name
    from_the_shell = frozenset(current(os.environ).keys() - current(flags.typed_settings(args)).keys())
    name = endpoint_name(args.name, model)
    return DeployRequest(name, flags.changes(args), flags.plan_request(args), None, settings, from_the_shell)


def _only_print(args: Namespace, proposal: Proposal, old: Endpoint | None) -> int:
    """A live endpoint is written as it is, so only a plan gets its revision pinned."""
    if args.write:
        file.write(args.write, proposal.endpoint, proposal.model.commit if proposal.model and not old else None)
    else:
        body = to_update(old, proposal.endpoint) if old else to_create(proposal.endpoint)
        print(redact(json.dumps(without_secrets(body), indent=2)))
    return 0
