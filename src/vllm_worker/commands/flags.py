"""From the flags that `fit` and `deploy` share to typed requests."""

import os
import re
from argparse import Namespace

from vllm_worker.config.values import tidy, unquote
from vllm_worker.cost.bill import Scaling, Source
from vllm_worker.cost.market import Market
from vllm_worker.cost.planned_model import cuda_for
from vllm_worker.cost.request import Demand, GpuRequest, PlanRequest
from vllm_worker.endpoint.account import todays_market
from vllm_worker.endpoint.request import Changes
from vllm_worker.endpoint.settings import image_reference
from vllm_worker.endpoint.variables import Variables, is_reference, spelled, with_local_files
from vllm_worker.failures import invalid_request
from vllm_worker.logs import is_secret_name, keep_secret


def plan_request(args: Namespace) -> PlanRequest:
    gpu = GpuRequest(args.gpu, args.gpu_memory_gib, args.compute_capability, args.gpus)
    demand = Demand(
        users=args.users,
        input_tokens=args.input_tokens,
        output_tokens=args.output_tokens,
        cached_tokens=args.cached_tokens,
        min_tokens_per_s=args.min_tokens_per_s,
        max_first_token_s=args.max_first_token_s,
        requests_per_day=args.requests_per_day,
        hours_per_day=args.hours_per_day,
    )
    scaling = Scaling(args.idle_timeout, args.min_workers, _source(args), has_flashboot=args.flashboot != "off")
    return PlanRequest(gpu, demand, scaling, args.max_workers, args.checkpoint_gib)


def _source(args: Namespace) -> Source:
    if args.cached_model:
        return "cached"
    return "volume" if _id_or_none(args.volume) else "hub"


def changes(args: Namespace) -> Changes:
    return Changes(
        image=image_reference(args.image) if args.image else None,
        min_workers=args.min_workers,
        max_workers=args.max_workers,
        idle_timeout=args.idle_timeout,
        flashboot=args.flashboot,
        volume=_id_or_none(args.volume),
        registry=_id_or_none(args.registry),
        cached_model=args.cached_model,
        env=with_local_files(_variables(args.env) | _model(args)),
        unset=tuple(spelled(unquote(name)) for name in args.unset),
    )


def _id_or_none(typed: str | None) -> str | None:
    """`none` gives an empty text, which takes the thing away. An empty value is as if the flag were not there."""
    if not unquote(typed or ""):
        return None
    return tidy({"ID": typed or ""}).get("ID", "")


def _variables(pairs: list[str]) -> Variables:
    variables = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise invalid_request("An --env is not NAME=VALUE, or NAME.", "Write it as in --env MAX_MODEL_LEN=8192.")
        if not equals:
            value = _from_the_shell(name)
        if name == "RUNPOD_INIT_TIMEOUT" and not unquote(value).isdecimal():
            raise invalid_request("RUNPOD_INIT_TIMEOUT is not a whole number.", "Give it in seconds.")
        if is_secret_name(name) and not is_reference(value):
            keep_secret(value)
        variables[spelled(name)] = unquote(value)
    return variables


def _from_the_shell(name: str) -> str:
    value = os.environ.get(name) or os.environ.get(spelled(name))
    if value:
        return value
    is_a_name = name.isupper() or spelled(name) != name  # or else it may be a secret that has lost its NAME=
    shown = name if is_a_name else "NAME"
    raise invalid_request(f"--env {shown} has no value, and your shell has none.", f"Write --env {shown}=VALUE.")


def _model(args: Namespace) -> Variables:
    model = unquote(args.model or "")
    return {"MODEL_NAME": model} if model else {}


def market(args: Namespace, image: str) -> Market:
    return todays_market(cuda_for(image), must_be_live=args.live_prices)
