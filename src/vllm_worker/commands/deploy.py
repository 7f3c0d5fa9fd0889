"""`vllm-worker deploy`: makes an endpoint or changes one, shows what changes first, and waits until it answers."""

import asyncio
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx2
from rich.console import RenderableType

from vllm_worker.commands import offers
from vllm_worker.commands.smoke import base_url, how_to_call, smoke
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import parse_keys, unquote
from vllm_worker.cost import bill
from vllm_worker.endpoint import changes, proposal
from vllm_worker.endpoint import file as endpoint_file
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.proposal import Proposal
from vllm_worker.endpoint.rollout import Rollout
from vllm_worker.endpoint.settings import Endpoint, Json, endpoint_name, from_api, to_create, to_update, without_secrets
from vllm_worker.endpoint.variables import Variables, current, for_planning, holds_secret, spelled, with_local_files
from vllm_worker.failures import Code, Failure, invalid_request, quoted
from vllm_worker.logs import keep_secret, redact
from vllm_worker.model.hub import needs_a_token
from vllm_worker.startup import time_limit

DIFFERS = 3  # the exit code of --diff; 1 is a failure, and 2 a wrong flag
_CHECK_BESIDE_THE_START_S = 900  # a host may have to pull the image first
_FIRST_QUOTA_OF_WORKERS = 5


class _Request:
    """What the command line asks for, before any endpoint has been looked up."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._file = endpoint_file.read(Path(unquote(args.file))) if args.file else None
        self._further = with_local_files(_further_variables(args.env))
        self._environ = {} if self._file else with_local_files(os.environ | self._further)
        model = unquote(args.model or "") or all_variables(for_planning(self._environ)).get("MODEL_NAME")
        self.changes_only = not (self._file or model)
        if self._file:
            self.name = self._file.name
        elif model:
            self.name = endpoint_name(args.name, _repo_of(model))
        else:
            self.name = unquote(args.name or "")
        if not self.name:
            fix = "Pass a model to deploy, --name to change an endpoint, or --file."
            raise invalid_request("No model is named, in the command or in MODEL_NAME, and no endpoint.", fix)

    def proposal(self, old: Endpoint | None) -> Proposal:
        if self._file:
            found = proposal.for_a_file(self._args, self._file, old)
        elif not self.changes_only:
            found = proposal.for_a_model(self._args, self.name, old, self._further, self._environ)
        elif old:
            found = proposal.for_changes(self._args, old, self._further)
        else:
            raise invalid_request(
                f"There is no endpoint {quoted(self.name)}.", "Check --name, or pass a model to make it."
            )
        changes.check_workers(found.endpoint)
        if old and old.is_queue != found.endpoint.is_queue:
            message = f"{self.name} is a {'queue' if old.is_queue else 'load balancer'}, which cannot be changed."
            raise invalid_request(message, "Give the endpoint another name.")
        return found


def _repo_of(model: str) -> str:
    try:
        return parse_reference(model, "MODEL_NAME").name
    except ValueError:
        return model  # planning reports it


def run(args: Namespace) -> int:
    args.unset = [spelled(unquote(name)) for name in args.unset]
    _refuse_flags_beside_a_file(args)
    request = _Request(args)
    is_whole = args.file or args.image  # with no image, the command leans on an endpoint that exists
    if (args.write or (args.dry_run and is_whole)) and not request.changes_only:  # these need no key
        return _only_print(args, request.proposal(None), None)
    with RunPodApi() as api:
        existing = api.endpoint_named(request.name)
        old = from_api(existing) if existing else None
        for name, text in old.env.items() if old else ():
            if holds_secret(name, text):
                keep_secret(text)
        found = _with_runpods_facts(api, request.proposal(old), old)
        if args.dry_run or args.write:
            return _only_print(args, found, old)
        _check_token(found, old)
        update = to_update(old, found.endpoint) if old else None
        offers.show(_description(found, old))
        if args.diff:
            return 0 if update == {} else DIFFERS
        if update != {} and not (args.yes or _is_confirmed()):
            print("Nothing was changed. --yes skips the question.")
            return 1
        if existing is None:
            existing = api.create(to_create(found.endpoint))
            print(f"Created {existing['id']}.")
        elif update:
            existing = api.update(existing["id"], update)
            print(f"Updated {existing['id']}.")
        return _check(api, existing, found.endpoint, args.timeout, was_changed=bool(update))


def _refuse_flags_beside_a_file(args: Namespace) -> None:
    allowed = ("command", "file", "yes", "diff", "dry_run", "timeout", "unset", "live_prices")
    given = [name for name, value in vars(args).items() if value not in (None, []) and name not in allowed]
    if args.file and given:
        flag = "A model" if given[0] == "model" else f"--{given[0].replace('_', '-')}"
        raise invalid_request(f"{flag} cannot go with --file, which holds all of the endpoint.", "Put it in the file.")


def _further_variables(pairs: list[str]) -> Variables:
    variables = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name)):
            raise invalid_request("An --env is not NAME=VALUE.", "Write it as in --env MAX_MODEL_LEN=8192.")
        if name == "RUNPOD_INIT_TIMEOUT" and not unquote(value).isdecimal():
            raise invalid_request("RUNPOD_INIT_TIMEOUT is not a whole number.", "Give it in seconds.")
        if holds_secret(name, value):
            keep_secret(value)
        variables[spelled(name)] = unquote(value)
    return variables


def _only_print(args: Namespace, found: Proposal, old: Endpoint | None) -> int:
    """A live endpoint is written as it is, so only a plan gets its revision pinned."""
    if args.write:
        commit = found.requirements.commit if found.requirements and not old else None
        endpoint_file.write(args.write, found.endpoint, commit)
    else:
        body = to_update(old, found.endpoint) if old else to_create(found.endpoint)
        print(redact(json.dumps(without_secrets(body), indent=2)))
    return 0


def _with_runpods_facts(api: RunPodApi, found: Proposal, old: Endpoint | None) -> Proposal:
    """Looks up the credential's id, and the size and the place of each volume."""
    new = found.endpoint
    notes = []
    if new.registry and not (old and old.registry == new.registry):
        new = replace(new, registry=_registry_id(api.registries(), new.registry))
    volumes = [api.volume(volume_id) for volume_id in new.volumes]
    is_as_it_was = old and old.volumes == new.volumes
    if volumes and not (new.data_centers or (is_as_it_was and old and not old.data_centers)):
        places = dict.fromkeys(volume["dataCenter"] for volume in volumes)  # a worker must run where its volume is
        new = replace(new, data_centers=tuple(places))
    has_another_model = not old or proposal.served_name(old) != proposal.served_name(new)
    model_gb = found.offer.model_gb if found.offer else 0
    for volume in volumes:
        if volume["size"] < model_gb and (has_another_model or not is_as_it_was):
            message = f"The volume {volume['id']} has {volume['size']} GB, but the model takes {model_gb:.1f} GB."
            fix = f"Enlarge it to {bill.volume_gb(model_gb)} GB in RunPod's console, or do without: --volume none."
            raise Failure(Code.DISK_FULL, message, fix)
        usd = bill.VOLUME_USD_PER_GB * volume["size"]
        notes.append(f"The volume of {volume['size']} GB costs ${usd:.2f} a month, also while the endpoint is idle.")
    return replace(found, endpoint=new, notes=[*found.notes, *notes])


def _registry_id(registries: list[Json], typed: str) -> str:
    for registry in registries:
        if typed.lower() in (registry["id"].lower(), registry["name"].lower()):
            return str(registry["id"])
    known = ", ".join(registry["name"] for registry in registries) or "none"
    message = f"RunPod has no registry credential {quoted(typed)}. The account has: {known}."
    raise invalid_request(message, "Add it in the console, under Settings, Container Registry Auth.")


def _check_token(found: Proposal, old: Endpoint | None) -> None:
    """This machine may have read the model with the token of `hf auth login`, which is not sent unasked."""
    new = found.endpoint
    deployment = found.requirements and found.requirements.deployment
    if not deployment or "HF_TOKEN" in current(new.env) or deployment.settings.fit_check != "enforce":
        return
    had_none = old and "HF_TOKEN" not in current(old.env) and proposal.served_name(old) == proposal.served_name(new)
    if had_none:  # so it has its own way to the model, such as a cached copy
        return
    for part in deployment.references:
        if not (part.is_path or part.in_object_store) and needs_a_token(part):
            fix = (
                "Make a secret in RunPod's console and set HF_TOKEN to '{{ RUNPOD_SECRET_its_name }}', or pass "
                '--env HF_TOKEN="$(hf auth token)". If the workers have a copy already, set FIT_CHECK=warn.'
            )
            raise Failure(Code.MODEL_GATED, f"{part.name} needs a token, and the endpoint would have no HF_TOKEN.", fix)


def _description(found: Proposal, old: Endpoint | None) -> Iterator[RenderableType]:
    new = found.endpoint
    if old is None:
        yield from (f"Create the endpoint {new.name}:\n", offers.settings_table(new), "")
    elif to_update(old, new):
        yield from (f"Update the endpoint {old.name}:\n", *offers.difference(old, new), "\nAll else stays.")
    else:
        yield f"The endpoint {old.name} is as asked already."
    yield from found.notes
    if found.offer and found.requirements and (old is None or (old.env, old.pools) != (new.env, new.pools)):
        offer = found.offer
        yield f"For {offers.load_line(offer)}: {offers.summary(offer)} Prices are of {found.requirements.prices_as_of}."
        yield from (*offers.estimate_lines(offer), *offer.plan.notes, *found.requirements.notes)
    if new.min_workers and not (old and old.min_workers == new.min_workers):
        usd = found.offer and found.offer.pool.usd_per_hour(new.gpus * new.min_workers)
        yield f"Active workers are paid for around the clock{f': ${usd * bill.MONTH_H:,.0f} a month' if usd else ''}."
    elif old is None and not new.volumes:
        yield "Idle, it costs nothing."
    if new.max_workers > max(_FIRST_QUOTA_OF_WORKERS, old.max_workers if old else 0):
        yield f"A new account may have {_FIRST_QUOTA_OF_WORKERS} workers in all. --max-workers sets fewer."
    if any("/runpod-volume/" in text for text in new.env.values()) and not new.volumes:
        yield "A variable names a path on a network volume, but the endpoint has none. --volume attaches one."
    if Path(new.env.get("MODEL_NAME", "-")).is_dir():
        yield "MODEL_NAME is a folder here. The workers need it at that path, in the image or on the volume."


def _is_confirmed() -> bool:
    print("Go ahead? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _check(api: RunPodApi, made: Json, endpoint: Endpoint, timeout_s: float | None, *, was_changed: bool) -> int:
    if not endpoint.max_workers:
        print("It may have no workers, so it is not checked.")
        return 0
    urls = made.get("requestUrls") or {}
    url = base_url(urls.get("run") or urls.get("base") or made["id"])
    init_timeout = endpoint.env.get("RUNPOD_INIT_TIMEOUT", "")
    init_timeout_s = int(init_timeout) if init_timeout.isdecimal() else time_limit.DEFAULT_LIMIT_S
    timeout_s = timeout_s or init_timeout_s + _CHECK_BESIDE_THE_START_S
    own_keys = parse_keys(all_variables(for_planning(endpoint.env)).get("API_KEY", ""))
    headers = {"Authorization": f"Bearer {api.key}"}
    if own_keys and not endpoint.is_queue:
        headers["x-api-key"] = own_keys[0]
    model = proposal.served_name(endpoint)
    print("Waiting for a worker of this release to answer, which pays for one start.", flush=True)
    with httpx2.Client(base_url=url, headers=headers) as client:
        rollout = Rollout(api, made["id"], client, is_queue=endpoint.is_queue)
        try:
            rollout.wait(model, timeout_s)
        except Failure:
            way_back = " To go back, deploy the values marked - above, or the old file." if was_changed else ""
            print(
                f"The endpoint {made['id']} has these settings, but has not answered with them.{way_back}", flush=True
            )
            raise
    sample = asyncio.run(smoke(url, headers, timeout_s))
    if sample is None and rollout.outlast_the_old_workers(timeout_s):  # one of them may have failed the check
        sample = asyncio.run(smoke(url, headers, timeout_s))
    if sample is None:
        print(f"The endpoint exists, but does not work yet. Try: vllm-worker diagnose --endpoint {made['id']}")
        return 1
    print(f"\n{how_to_call(sample, url, model or 'MODEL', with_key=True, has_queue=endpoint.is_queue)}")
    return 0
