"""`vllm-worker deploy`: makes an endpoint or changes one, shows what changes first, and waits until it answers."""

import contextlib
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from vllm_worker.commands import flags
from vllm_worker.commands.file_writing import write
from vllm_worker.commands.releasing import ask_and_release
from vllm_worker.commands.screen import say_json
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import tidy, unquote
from vllm_worker.endpoint import file, live, reach, shell
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.proposal import Proposal, propose
from vllm_worker.endpoint.request import Changes, DeployRequest
from vllm_worker.endpoint.settings import Endpoint, endpoint_name, to_create, to_update, without_secrets
from vllm_worker.endpoint.variables import for_planning
from vllm_worker.failures import Failure, invalid_request, since_0_5

_OVERRIDE_A_FILE = ("name", "image", "env", "unset", "cached_model")
_SET_NOTHING = ("command", "file", "yes", "diff", "dry_run", "timeout", "keep_failed", "live_prices")


def run(args: Namespace) -> int:
    request = _from_a_file(args) if args.file else _from_flags(args)
    image = request.changes.image or (request.file.endpoint.image if request.file else "")
    # With no image, the command leans on an endpoint that exists. Otherwise, printing needs no key.
    if (args.write or (args.dry_run and image)) and (request.file or request.has_a_model):
        _check_the_shell(request, None)
        return _only_print(args, propose(request, None, flags.market(args, image), None), None)

    with RunPodApi() as api:
        found = live.find(api, request.name)
        old = found.endpoint if found else None
        _check_the_shell(request, old)
        _check_the_endpoint(request, found)
        proposal = propose(request, old, flags.market(args, image or (old.image if old else "")), api)
        if args.dry_run or args.write:
            return _only_print(args, proposal, old)
        notes = [] if request.file else shell.notes_on(os.environ, request.changes.env)
        proposal = replace(proposal, notes=proposal.notes + notes)
        return ask_and_release(api, found, proposal, args, keeps_failed=args.keep_failed)


def _check_the_shell(request: DeployRequest, old: Endpoint | None) -> None:
    if request.has_a_model:
        shell.refuse_those_that_were_meant(
            os.environ, request.changes.env, old.env if old else {}, request.changes.unset
        )
    elif not request.file and "MODEL_NAME" in tidy(os.environ):
        names_nothing = request.changes == Changes() and not request.plan.gpu.name
        is_another_model = old and old.settings.get("MODEL_NAME") != tidy(os.environ)["MODEL_NAME"]
        if old is None or request.plan.demand.is_stated or (names_nothing and is_another_model):
            raise _model_in_the_shell()


def _model_in_the_shell() -> Failure:
    message = "MODEL_NAME is only in your shell, whose settings never go to an endpoint."
    return invalid_request(message, since_0_5("Name the model in the command, or add --env MODEL_NAME."))


def _check_the_endpoint(request: DeployRequest, found: LiveEndpoint | None) -> None:
    if request.has_a_model and not (found or request.changes.image):
        raise invalid_request("A new endpoint needs the worker's image.", "Pass --image REGISTRY/NAME:TAG.")
    if found and request.changes.cached_model is not None and not found.knows_its_cached_model:
        message = "The cached model cannot be changed: only RunPod's GraphQL API can do that, and it does not answer."
        raise invalid_request(message, "Change it in RunPod's console, or use a key that may write through GraphQL.")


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
    changes = flags.changes(args)
    model = all_variables(for_planning(changes.env)).get("MODEL_NAME")
    if model:
        with contextlib.suppress(ValueError):  # the plan reports it
            model = parse_reference(model, "MODEL_NAME").label
        return DeployRequest(endpoint_name(args.name, model), changes, flags.plan_request(args), has_a_model=True)
    if unquote(args.name or ""):
        return DeployRequest(unquote(args.name), changes, flags.plan_request(args))
    if "MODEL_NAME" in all_variables(for_planning(os.environ)):
        raise _model_in_the_shell()
    raise invalid_request(
        "No model is named, and no endpoint.", "Pass a model to deploy, --name to change an endpoint, or --file."
    )


def _only_print(args: Namespace, proposal: Proposal, old: Endpoint | None) -> int:
    if args.write:
        write(args.write, proposal.endpoint)
        return 0
    new, _ = reach.with_the_token_as_a_secret(proposal.endpoint, old)
    say_json(without_secrets(to_update(old, new) if old else to_create(new)))
    return 0
