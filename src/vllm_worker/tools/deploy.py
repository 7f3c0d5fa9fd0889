"""`vllm-worker deploy`: the endpoint that `fit` recommends, made or brought up to date, and checked."""

import asyncio
import json
import os
import re
import sys
from argparse import Namespace
from pathlib import Path

from vllm_worker.config.values import unquote
from vllm_worker.failures import Code, Failure, invalid_request, quoted
from vllm_worker.logs import keep_secret, redact
from vllm_worker.tools import offers
from vllm_worker.tools.endpoint import Endpoint, as_update, endpoint_settings, holds_secret, is_setting, without_secrets
from vllm_worker.tools.planning import Requirements, read_requirements
from vllm_worker.tools.ranking import Offer, with_enough_workers
from vllm_worker.tools.runpod_api import RunPodApi
from vllm_worker.tools.smoke import base_url, how_to_call, smoke

_CHECK_BESIDE_THE_START_S = 900  # a host may have to pull the image first


def run(args: Namespace) -> int:
    further = _further_variables(args.env)
    requirements = read_requirements(args, os.environ | further)
    offer = _choose(requirements)
    endpoint = _endpoint(args, requirements, offer, further)
    if args.dry_run:
        print(redact(json.dumps(without_secrets(endpoint), indent=2)))
        return 0
    with RunPodApi() as api:
        if endpoint.get("networkVolumes"):  # a worker must run where its volume is
            endpoint["dataCenterIds"] = [api.volume(endpoint["networkVolumes"][0])["dataCenter"]]
        existing = api.endpoint_named(endpoint["name"])
        if existing and existing.get("type", endpoint["type"]) != endpoint["type"]:
            message = f"{endpoint['name']} is an endpoint of type {existing['type']}, which cannot be changed."
            raise invalid_request(message, "Pass another --name.")
        body = as_update(endpoint, existing, requirements.setup.schema) if existing else endpoint
        _show(requirements, offer, endpoint | body, existing)
        if not (args.yes or _is_confirmed()):
            print("Nothing was changed. --yes skips the question.")
            return 1
        made = api.update(existing["id"], body) if existing else api.create(body)
    print(f"{'Updated' if existing else 'Created'} {made['id']}. Checking it, which waits for a worker.", flush=True)
    return _check(made, requirements, api.key, int(endpoint["env"]["RUNPOD_INIT_TIMEOUT"]) + _CHECK_BESIDE_THE_START_S)


def _further_variables(pairs: list[str]) -> dict[str, str]:
    variables = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name)):
            raise invalid_request("An --env is not NAME=VALUE.", "Write it as in --env MAX_MODEL_LEN=8192.")
        if name == "RUNPOD_INIT_TIMEOUT" and not unquote(value).isdecimal():
            raise invalid_request("RUNPOD_INIT_TIMEOUT is not a whole number.", "Give it in seconds.")
        if holds_secret(name, value):
            keep_secret(value)
        variables[name] = unquote(value)
    return variables


def _choose(requirements: Requirements) -> Offer:
    offer = with_enough_workers(requirements.best(requirements.setup))
    if offer.plan.failure:
        raise offer.plan.failure
    if requirements.too_long:
        raise Failure(Code.CONTEXT_DOES_NOT_FIT, requirements.too_long, "Lower --input-tokens or --output-tokens.")
    if not offer.pool.id:
        fix = "Name a pool with --gpu, or pass --live-prices to read the pools from RunPod."
        raise invalid_request(f"No pool is known for {offer.setup.hardware.name}.", fix)
    if not (offer.serves or requirements.names_its_gpu):
        fix = "Lower --users or --min-tokens-per-s, or take the nearest with --gpu and --gpus."
        raise invalid_request(f"No pool serves this load well. The nearest is {offers.summary(offer)}", fix)
    return offer


def _endpoint(args: Namespace, requirements: Requirements, offer: Offer, further: dict[str, str]) -> Endpoint:
    image = unquote(args.image).removeprefix("https://")
    if not re.fullmatch(r"[\w.:/@-]+", image):
        raise invalid_request(f"{quoted(image)} is not an image.", "Write it as REGISTRY/NAME:TAG.")
    model = requirements.deployment.model.name.rstrip("/").rpartition("/")[2]
    name = unquote(args.name or "") or re.sub(r"[^a-z0-9]+", "-", f"vllm-{model.lower()}")
    settings = endpoint_settings(
        offer, requirements.deployment, cuda=requirements.cuda, volume=unquote(args.volume or "")
    )
    unread = {key: text for key, text in further.items() if not is_setting(key, requirements.setup.schema)}
    return {"name": name, "image": image} | settings | {"env": settings["env"] | unread}


def _show(requirements: Requirements, offer: Offer, endpoint: Endpoint, existing: Endpoint | None) -> None:
    console = offers.console()
    action = f"Update {existing['id']}," if existing else "Create"
    console.print(f"{action} the endpoint {endpoint['name']}, for {offers.load_line(offer.load)}:\n")
    console.print(offers.settings_table(endpoint))
    console.print(f"\n{offers.summary(offer)} Prices are of {requirements.prices_as_of}; idle, it costs nothing.")
    notes = [*offers.estimate_lines(offer), *offer.plan.notes, *requirements.notes]
    old_variables = (existing or {}).get("env") or {}
    dropped = sorted(old_variables.keys() - endpoint["env"].keys())
    if dropped:
        notes.append(f"These variables of the endpoint will be removed: {', '.join(dropped)}.")
    if Path(endpoint["env"]["MODEL_NAME"]).is_dir():
        notes.append("MODEL_NAME is a folder here. The workers need it at that path, in the image or on the volume.")
    for note in notes:
        console.print(redact(note))


def _is_confirmed() -> bool:
    print("Go ahead? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _check(endpoint: Endpoint, requirements: Requirements, key: str, timeout_s: float) -> int:
    urls = endpoint.get("requestUrls") or {}
    url = base_url(urls.get("run") or urls.get("base") or endpoint["id"])
    sample = asyncio.run(smoke(url, key, timeout_s))
    if sample is None:
        print(f"The endpoint exists, but does not work yet. Try: vllm-worker diagnose --endpoint {endpoint['id']}")
        return 1
    is_queue = requirements.deployment.settings.worker_mode == "queue"
    print(f"\n{how_to_call(sample, url, requirements.deployment.served_names[0], with_key=True, has_queue=is_queue)}")
    return 0
