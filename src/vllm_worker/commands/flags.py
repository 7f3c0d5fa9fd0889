"""From the flags that `fit` and `deploy` share, and from the shell, to typed requests."""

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
from vllm_worker.endpoint.variables import Variables, holds_secret, spelled, with_local_files
from vllm_worker.failures import invalid_request
from vllm_worker.logs import keep_secret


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
        env=with_local_files(_variables(args.env)),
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
        if not (equals and re.fullmatch(r"[A-Za-z_]\w*", name)):
            raise invalid_request("An --env is not NAME=VALUE.", "Write it as in --env MAX_MODEL_LEN=8192.")
        if name == "RUNPOD_INIT_TIMEOUT" and not unquote(value).isdecimal():
            raise invalid_request("RUNPOD_INIT_TIMEOUT is not a whole number.", "Give it in seconds.")
        if holds_secret(name, value):
            keep_secret(value)
        variables[spelled(name)] = unquote(value)
    return variables


def typed_settings(args: Namespace) -> Variables:
    """Returns those of the command itself, which win over the shell's."""
    model = unquote(args.model or "")
    return _variables(args.env) | ({"MODEL_NAME": model} if model else {})


def all_settings(args: Namespace) -> Variables:
    return with_local_files(dict(os.environ) | typed_settings(args))


def market(args: Namespace, image: str) -> Market:
    return todays_market(cuda_for(image), must_be_live=args.live_prices)
