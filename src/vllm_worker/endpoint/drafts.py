"""The three ways to say what an endpoint should be: a model to plan for, a few changes, or a file."""

from dataclasses import dataclass, field, replace

from vllm_worker.config.references import is_only_on_a_volume
from vllm_worker.cost.market import Market
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import cuda_for, read_model
from vllm_worker.cost.planner import Planner, Recommendation
from vllm_worker.cost.request import PlanRequest
from vllm_worker.endpoint import changes, planned
from vllm_worker.endpoint.file import KEPT_UNLESS_STATED, EndpointFile
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.settings import Endpoint, endpoint_name
from vllm_worker.endpoint.variables import current, for_planning, holds_secret, is_reference, is_setting
from vllm_worker.failures import Code, Failure, invalid_request, quoted


@dataclass(frozen=True)
class Draft:
    endpoint: Endpoint
    notes: list[str] = field(default_factory=list)
    offer: Offer | None = None  # on its first pool, if that was chosen for a load


def draft(request: DeployRequest, old: Endpoint | None, market: Market) -> Draft:
    if request.file:
        return _from_a_file(request, request.file, old)
    if request.settings:
        return _for_a_model(request, old, market)
    if old is None:
        message = f"There is no endpoint {quoted(request.name)}."
        raise invalid_request(message, "Check --name, or pass a model to make it.")
    return _from_changes(request, old, market)


def new_endpoint(request: DeployRequest, planner: Planner, recommendation: Recommendation) -> Endpoint:
    """Returns what `fit` recommends, and what `deploy` makes of the same flags."""
    has_volume = bool(request.changes.volume)
    plan = planned.planned(planner.model, recommendation, request.settings, has_volume=has_volume)
    name = endpoint_name(request.name, planner.model.deployment.model.name)
    named = replace(plan, name=name, image=request.changes.image or "")
    return _with_the_commands_own(request, planner, named)


def _with_the_commands_own(request: DeployRequest, planner: Planner, endpoint: Endpoint) -> Endpoint:
    """A setting that the plan has dropped, such as a split over other GPUs, stays dropped."""
    schema = planner.model.schema
    typed = {name: text for name, text in request.settings.items() if is_reference(text) and is_setting(name, schema)}
    for name, text in request.changes.env.items():
        if name in endpoint.env or not is_setting(name, schema):
            typed[name] = text
    changed = changes.with_changes(replace(endpoint, env=endpoint.env | typed), request.changes)
    return changes.without_slices(changed, planner.market)


def _for_a_model(request: DeployRequest, old: Endpoint | None, market: Market) -> Draft:
    planner = _planner(request, old, market)
    notes = [note for note in planner.model.deployment.notes if "Did you mean" in note]  # such a one is not sent
    config_file = current(request.settings).get("VLLM_CONFIG_FILE", "")
    if is_only_on_a_volume(config_file):
        notes.append(f"{config_file} is not on this machine, so it is not checked.")
    if old is None:
        recommendation = planner.recommendation()
        return Draft(new_endpoint(request, planner, recommendation), notes, recommendation.first)

    recommendation, plan = _plan_for_an_update(request, planner, old)
    left_out = planned.not_for_an_old_endpoint(recommendation, old)
    plan = replace(plan, env={name: text for name, text in plan.env.items() if name not in left_out})
    states_a_load = request.plan.demand.is_stated
    new = planned.with_another_model(old, plan, planner.model.schema, states_a_load=states_a_load)
    new = replace(new, image=request.changes.image or old.image, is_queue=plan.is_queue)
    new = _with_the_commands_own(request, planner, new)
    if new.settings["MODEL_NAME"] != planner.model.deployment.env["MODEL_NAME"]:
        message = f"The endpoint's start command names the model {quoted(new.settings['MODEL_NAME'])}, and would win."
        raise invalid_request(message, "Clear it in RunPod's console, or by `start_command: none` in the file.")

    for name, text in plan.env.items():
        if is_reference(new.env.get(name, "")) and not is_reference(text):
            notes.append(f"{name} stays a reference to RunPod's secret.")
    if "MAX_MODEL_LEN" in left_out and "MAX_MODEL_LEN" in old.env:
        context = recommendation.context
        notes.append(f"The context would depend on the card. All hold --env MAX_MODEL_LEN={context}.")
    dropped_pools = [pool for pool in old.pools if pool not in new.pools]
    if dropped_pools and not planner.named_pool:
        lack = "serve this load" if states_a_load else "hold this model"
        notes.append(f"The endpoint leaves {', '.join(dropped_pools)}, which would not {lack}.")
    return Draft(new, notes, recommendation.first)


def _planner(request: DeployRequest, old: Endpoint | None, market: Market) -> Planner:
    """An update keeps the endpoint's type, its token and its scaling, so the plan is made with them."""
    inherited = {}
    if old and not old.is_queue:
        inherited["WORKER_MODE"] = "http"
    if old and holds_secret("HF_TOKEN", old.env.get("HF_TOKEN", "")):
        inherited["HF_TOKEN"] = old.env["HF_TOKEN"]
    lacking = {name: text for name, text in inherited.items() if name not in current(request.settings)}
    image = request.changes.image or (old.image if old else "")
    try:
        model = read_model(for_planning(request.settings | lacking), image, request.plan.checkpoint_gib)
    except Failure as failure:
        if failure.code != Code.MODEL_GATED:
            raise
        also = "The plan needs it on this machine, even if the endpoint has it as one of RunPod's secrets."
        raise replace(failure, fix=f"{failure.fix} {also}") from None
    return Planner(model, _with_the_old_scaling(request.plan, old) if old else request.plan, market)


def _with_the_old_scaling(plan: PlanRequest, old: Endpoint) -> PlanRequest:
    asked = plan.scaling
    active_workers = asked.active_workers
    if active_workers is None:  # what its active workers have been told to do is theirs to keep
        active_workers = old.min_workers if old.env.get("START_MODE") == "throughput" else 0
    scaling = replace(asked, idle_timeout_s=asked.idle_timeout_s or old.idle_timeout, active_workers=active_workers)
    return replace(plan, scaling=scaling)


def _plan_for_an_update(request: DeployRequest, planner: Planner, old: Endpoint) -> tuple[Recommendation, Endpoint]:
    """The endpoint keeps each pool that will do. One that is not known here has not been tried, and stays too."""
    tried = []
    if not planner.named_pool:
        pools = planner.market.allowed(old.pools, old.excluded_cards)
        tried = planner.offers_on(pools, request.plan.gpu.count or old.gpus)
    staying = [offer for offer in tried if _will_do(offer, planner, old)]
    if staying and planner.request.demand.is_stated:  # the endpoint has one number of workers, for whichever it gets
        most_workers = max(offer.workers for offer in staying)
        staying = [replace(offer, workers=most_workers) for offer in staying]
    recommendation = Recommendation(staying) if staying else planner.recommendation()
    has_volume = changes.with_changes(old, request.changes).has_volume
    plan = planned.planned(planner.model, recommendation, request.settings, has_volume=has_volume)
    if not staying:
        return recommendation, plan
    unfit = {offer.pool.id for offer in tried} - {offer.pool.id for offer in staying}
    kept_pools = tuple(pool for pool in old.pools if pool not in unfit)
    return recommendation, replace(plan, pools=kept_pools, excluded_cards=old.excluded_cards)


def _will_do(offer: Offer, planner: Planner, old: Endpoint) -> bool:
    """The model that the endpoint already runs, or one that cannot be read from here, gets the benefit of the doubt."""
    if planner.request.demand.is_stated:
        return offer.serves and not planner.too_long
    is_the_same_model = current(old.env).get("MODEL_NAME") == planner.model.deployment.env["MODEL_NAME"]
    if is_the_same_model or not planner.model.is_readable:
        return not offer.plan.failure
    return offer.holds_load


def _from_changes(request: DeployRequest, old: Endpoint, market: Market) -> Draft:
    if request.plan.demand.is_stated:
        raise invalid_request("A load is planned for a model, and none is named.", "Pass the model, or --max-workers.")
    new = changes.with_image(old, request.changes.image)
    new = replace(new, env=new.env | request.changes.env, gpus=request.plan.gpu.count or new.gpus)
    pool = market.named(request.plan.gpu)
    if pool and not pool.id:
        raise invalid_request("No pool is known for that GPU.", "Name a pool with --gpu.")
    if pool:
        new = replace(new, pools=(pool.id,), excluded_cards=tuple(card.runpod_id for card in pool.excluded))
    if pool or new.gpus != old.gpus:
        new = changes.without_slices(new, market)

    missing = [name for name in request.changes.unset if name not in old.env]
    notes = [f"The endpoint has no variable {name} to remove." for name in missing]
    cuda = cuda_for(new.image)
    if new.image != old.image and changes.with_cuda(new, cuda) != new:
        notes.append(f"The image may need CUDA {cuda}, but the endpoint allows hosts with an older one.")
    return Draft(changes.with_changes(new, request.changes), notes)


def _from_a_file(request: DeployRequest, file: EndpointFile, old: Endpoint | None) -> Draft:
    """A file cannot hold a secret, so one that the endpoint has is never lost for the file's lack of it."""
    wanted = changes.with_image(file.endpoint, request.changes.image)
    env = wanted.env | request.changes.env
    old_env = old.env if old else {}
    secrets = {name: text for name, text in old_env.items() if holds_secret(name, text) and name not in env}
    empty = {name: text for name, text in old_env.items() if not text}  # as a form sends them
    kept = {key: getattr(old, key) for key in KEPT_UNLESS_STATED if old and key not in file.keys}
    new = replace(wanted, name=request.name, env=empty | secrets | env, **kept)
    new = _with_its_type(changes.with_changes(new, request.changes), old)
    notes = [f"The secret in {name} stays; --unset {name} removes it." for name in secrets if name in new.env]
    return Draft(new, notes)


def _with_its_type(new: Endpoint, old: Endpoint | None) -> Endpoint:
    mode = current(new.env).get("WORKER_MODE")
    is_queue = (mode or "").lower() != "http"
    if old and not mode and "WORKER_MODE" not in current(old.env):  # the image may set it
        is_queue = old.is_queue
    new = replace(new, is_queue=is_queue)
    if is_queue:
        return new
    if not new.request_count:
        raise invalid_request("A load balancer scales by its count of requests.", "Add `request_count` to the file.")
    if new.ports:
        return new
    port = current(new.env).get("PORT", str(planned.HTTP_PORT))
    return replace(new, ports=(f"{port}/http",), env={"PORT": port, "PORT_HEALTH": port} | new.env)
