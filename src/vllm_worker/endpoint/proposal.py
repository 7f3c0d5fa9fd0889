"""The three ways to say what an endpoint should be: a model to plan for, a few changes, or a file."""

import contextlib
import os
from argparse import Namespace
from dataclasses import dataclass, field, replace

from vllm_worker.config import images
from vllm_worker.config.deployment import all_variables, read_deployment, worker_settings
from vllm_worker.config.references import is_only_on_a_volume
from vllm_worker.config.schema import shipped_schema
from vllm_worker.cost.ranking import Offer, with_enough_workers
from vllm_worker.endpoint import changes
from vllm_worker.endpoint.planning import Requirements, cuda_for, named_pool, read_requirements, states_a_load
from vllm_worker.endpoint.settings import Endpoint, image_reference
from vllm_worker.endpoint.variables import Variables, current, for_planning, holds_secret, is_reference, is_setting
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.plan.advice import advised_plan


@dataclass(frozen=True)
class Proposal:
    endpoint: Endpoint
    requirements: Requirements | None = None
    offer: Offer | None = None  # on its first pool
    notes: list[str] = field(default_factory=list)


def for_a_model(args: Namespace, name: str, old: Endpoint | None, further: Variables, environ: Variables) -> Proposal:
    """`further` has the variables of --env, and `environ` those and the shell's."""
    image = image_reference(args.image) if args.image else (old or Endpoint()).image
    if not (image or args.write):
        raise invalid_request("A new endpoint needs the worker's image.", "Pass --image REGISTRY/NAME:TAG.")
    requirements = _requirements(Namespace(**vars(args) | {"image": image}), environ, old)
    schema = requirements.setup.schema
    staying = _pools_that_stay(args, requirements, old) if old else []
    offer = staying[0] if staying else requirements.choice()
    has_volume = bool(changes.with_flags(old or Endpoint(), args).volumes)
    plan = changes.planned(requirements, offer, has_volume=has_volume)
    if old and staying:
        plan = changes.on_the_old_pools(plan, old, requirements.offers_on(old, offer.count), staying)
    new = changes.with_another_model(old, plan, schema, states_a_load=states_a_load(args)) if old else plan

    references = {key: text for key, text in environ.items() if is_reference(text) and is_setting(key, schema)}
    typed = references | {key: text for key, text in further.items() if key in new.env or not is_setting(key, schema)}
    overruled = [key for key in plan.env if is_reference(new.env[key]) and key not in typed]
    notes = [f"{key} stays a reference to RunPod's secret." for key in overruled]
    left = [pool for pool in (old or new).pools if pool not in new.pools]
    if left and not requirements.names_its_gpu:
        lack = "serve this load" if states_a_load(args) else "hold this model"
        notes.append(f"The endpoint leaves {', '.join(left)}, which would not {lack}.")
    new = replace(new, name=name, image=image, is_queue=plan.is_queue, env=new.env | typed)
    return Proposal(_without(changes.with_flags(new, args), args.unset), requirements, offer, notes)


def _requirements(args: Namespace, environ: Variables, old: Endpoint | None) -> Requirements:
    """An update keeps the endpoint's type and its token, so the plan is made with them."""
    inherited = {} if old is None or old.is_queue else {"WORKER_MODE": "http"}
    if old and holds_secret("HF_TOKEN", old.env.get("HF_TOKEN", "")):
        inherited["HF_TOKEN"] = old.env["HF_TOKEN"]
    lacking = {name: text for name, text in inherited.items() if name not in current(environ)}
    try:
        return read_requirements(args, _for_this_machine(environ | lacking))
    except Failure as failure:
        if failure.code != Code.MODEL_GATED:
            raise
        fix = (
            f"{failure.fix} The plan needs it on this machine, even if the endpoint has it as one of RunPod's secrets."
        )
        raise replace(failure, fix=fix) from None


def _for_this_machine(environ: Variables) -> Variables:
    """Where the endpoint's token is one of RunPod's secrets, this machine's own reads the Hub."""
    if is_reference(environ.get("HF_TOKEN", "")):
        return environ | {"HF_TOKEN": os.environ.get("HF_TOKEN", "")}
    return environ


def _pools_that_stay(args: Namespace, requirements: Requirements, old: Endpoint) -> list[Offer]:
    """The model that the endpoint already runs, or one that cannot be read from here, gets the benefit of the doubt."""
    if requirements.names_its_gpu:
        return []
    offers = [with_enough_workers(offer) for offer in requirements.offers_on(old, args.gpus or old.gpus)]
    if states_a_load(args):
        return [] if requirements.too_long else [offer for offer in offers if offer.serves]
    is_same = current(old.env).get("MODEL_NAME") == requirements.deployment.env["MODEL_NAME"]
    is_trusted = is_same or not requirements.sees_the_model
    return [offer for offer in offers if offer.holds_load or (is_trusted and not offer.plan.failure)]


def for_changes(args: Namespace, old: Endpoint, further: Variables) -> Proposal:
    if states_a_load(args):
        raise invalid_request("A load is planned for a model, and none is named.", "Pass the model, or --max-workers.")
    new = changes.with_image(old, args.image) if args.image else old
    new = replace(new, env=new.env | further, gpus=args.gpus or new.gpus)
    pool = named_pool(args)
    if pool and not pool.id:
        raise invalid_request("No pool is known for that GPU.", "Name a pool with --gpu, or pass --live-prices.")
    if pool:
        new = replace(new, pools=(pool.id,), excluded_cards=tuple(card.runpod_id for card in pool.excluded))
    proposal = _checked(args, _without(changes.with_flags(new, args), args.unset), old)
    notes = [f"The endpoint has no variable {name} to remove." for name in args.unset if name not in old.env]
    cuda = cuda_for(new.image)
    if new.image != old.image and changes.with_cuda(new, cuda) != new:
        notes.append(f"The image may need CUDA {cuda}, but the endpoint allows hosts with an older one.")
    return replace(proposal, notes=[*notes, *proposal.notes])


def for_a_file(args: Namespace, wanted: Endpoint, old: Endpoint | None) -> Proposal:
    """A file cannot hold a secret, so one that the endpoint has is never lost for the file's lack of it."""
    old_env = old.env if old else {}
    secrets = {name: text for name, text in old_env.items() if holds_secret(name, text) and name not in wanted.env}
    unset = {name: text for name, text in old_env.items() if not text}  # as a form sends them
    new = _without(replace(wanted, env=unset | secrets | wanted.env), args.unset)
    if old and "WORKER_MODE" not in current(new.env):  # the image may set it
        new = replace(new, is_queue=old.is_queue or "WORKER_MODE" in current(old.env))
    if not (new.is_queue or new.ports):
        port = current(new.env).get("PORT", str(changes.HTTP_PORT))
        new = replace(new, ports=(f"{port}/http",), env={"PORT": port, "PORT_HEALTH": port} | new.env)
    if not (new.is_queue or new.request_count):
        raise invalid_request("A load balancer scales by its count of requests.", "Add `request_count` to the file.")
    proposal = _checked(args, new, old)
    model_gb = proposal.offer.model_gb if proposal.offer else 0
    if not (new.disk_gb or new.volumes or model_gb):
        raise invalid_request("The model's size is not known here, so the disk cannot be sized.", "Add `disk_gb`.")
    settings = worker_settings(for_planning(new.env))
    new = replace(
        new,
        disk_gb=new.disk_gb or changes.disk_gb(model_gb, has_volume=bool(new.volumes)),
        execution_timeout=new.execution_timeout or changes.execution_timeout_s(settings.request_timeout),
    )
    if not (new.min_cuda or new.cuda_versions or (old and not (old.min_cuda or old.cuda_versions))):
        new = replace(new, min_cuda=proposal.requirements.cuda if proposal.requirements else cuda_for(new.image))
    notes = [f"The secret in {name} stays; --unset {name} removes it." for name in secrets if name in new.env]
    planned = proposal.requirements
    if planned and planned.commit and not planned.deployment.model.revision:
        notes.append(f"The model is not pinned, so a rollback may not bring it back. Add `revision: {planned.commit}`.")
    return replace(proposal, endpoint=new, notes=[*notes, *proposal.notes])


def _without(endpoint: Endpoint, names: list[str]) -> Endpoint:
    return replace(endpoint, env={name: text for name, text in endpoint.env.items() if name not in names})


def _checked(args: Namespace, new: Endpoint, old: Endpoint | None) -> Proposal:
    """Refuses what would certainly fail, unless the endpoint fails the same check as it stands."""
    if "MODEL_NAME" not in all_variables(for_planning(new.env)):
        return Proposal(new, notes=["No model is named, so the image or a file on the volume must name one."])
    proposal, failure = _plan_of(args, new)
    if failure is None:
        return proposal
    is_enforced = worker_settings(for_planning(new.env)).fit_check == "enforce" or failure.code == Code.INVALID_CONFIG
    if is_enforced and not _may_be_of_this_machine(failure, new):
        old_failure = _plan_of(args, old)[1] if old else None
        if old_failure is None or old_failure.message != failure.message:
            raise failure
    return replace(proposal, notes=[f"The plan could not be confirmed. {failure.message}"])


def _may_be_of_this_machine(failure: Failure, endpoint: Endpoint) -> bool:
    """A worker has its own network, its image's folders and its volume, and can read RunPod's secrets."""
    env = current(endpoint.env)
    sees_more = endpoint.volumes or is_reference(env.get("HF_TOKEN", "")) or env.get("MODEL_NAME", "").startswith("/")
    is_about_access = failure.code in (Code.MODEL_GATED, Code.MODEL_NOT_FOUND)
    return failure.retryable or (is_about_access and bool(sees_more))


def _plan_of(args: Namespace, endpoint: Endpoint) -> tuple[Proposal, Failure | None]:
    """Plans with the endpoint's own variables. The shell gives only its way to the Hub."""
    flags = Namespace(**vars(args) | {"model": None, "gpu": None, "gpus": endpoint.gpus, "image": endpoint.image})
    to_the_hub = {name: text for name, text in os.environ.items() if name.startswith("HF_") and name != "HF_OVERRIDES"}
    variables = {name: text for name, text in endpoint.env.items() if name != "ENGINE_PYTHON"}
    environ = _for_this_machine(to_the_hub | variables)
    try:
        requirements = read_requirements(flags, environ)
    except Failure as failure:
        return Proposal(endpoint), failure
    offers = requirements.offers_on(endpoint, endpoint.gpus)
    proposal = Proposal(endpoint, requirements, next(iter(offers), None))
    for offer in offers:
        failure_there = offer.plan.failure and advised_plan(offer.setup).failure
        if failure_there:
            return proposal, replace(failure_there, message=f"On {offer.pool.id}: {failure_there.message}")
    return proposal, None


def served_name(endpoint: Endpoint) -> str | None:
    """Returns None where it cannot be known from here."""
    if is_only_on_a_volume(current(endpoint.env).get("VLLM_CONFIG_FILE", "")):
        return None
    with contextlib.suppress(Failure):
        schema = shipped_schema(images.named_by(endpoint.image) or images.DEFAULT).as_in_image()
        return read_deployment(for_planning(endpoint.env), schema, baked=False).served_names[0]
    return None
