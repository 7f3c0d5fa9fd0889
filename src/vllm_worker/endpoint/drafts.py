"""The three ways to say what an endpoint should be: a model to plan for, a few changes, or a file."""

from dataclasses import dataclass, field, replace

from vllm_worker.config.deployment import all_variables
from vllm_worker.config.flags import AUTO
from vllm_worker.config.references import is_only_on_a_volume, parse_reference
from vllm_worker.cost.market import Market
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import cuda_for, read_model
from vllm_worker.cost.planner import Planner, Recommendation
from vllm_worker.cost.request import PlanRequest
from vllm_worker.endpoint import changes, planned
from vllm_worker.endpoint.file import KEPT_UNLESS_STATED, EndpointFile
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.settings import Endpoint, endpoint_name
from vllm_worker.endpoint.shown import EXTRA_ARGS, arguments_in, looks_like_a_secret
from vllm_worker.endpoint.variables import Variables, current, for_planning, spelled, with_the_way_to_the_hub
from vllm_worker.failures import Code, Failure, invalid_request, quoted, since_0_5

_PINS = ("MODEL_REVISION", "BASE_MODEL_REVISION")
_PARSERS = ("TOOL_CALL_PARSER", "REASONING_PARSER")
# With another model, each of these would give wrong answers or none.
_OF_ONE_MODEL = """CUSTOM_CHAT_TEMPLATE TOKENIZER_NAME TOKENIZER_REVISION MODEL_REVISION BASE_MODEL_NAME GGUF_FILE
    LORA_MODULES LORA_SOURCES SPECULATIVE_CONFIG HF_OVERRIDES"""


@dataclass(frozen=True)
class Draft:
    endpoint: Endpoint
    notes: list[str] = field(default_factory=list)
    offer: Offer | None = None  # on its first pool, if that was chosen for a load


def draft(request: DeployRequest, old: Endpoint | None, market: Market) -> Draft:
    if request.file:
        return _from_a_file(request, request.file, old)
    if request.has_a_model:
        return _for_a_model(request, old, market)
    if old is None:
        message = f"There is no endpoint {quoted(request.name)}."
        raise invalid_request(message, "Check --name, or pass a model to make it.")
    return _from_changes(request, old, market)


def new_endpoint(request: DeployRequest, planner: Planner, recommendation: Recommendation) -> Endpoint:
    """Returns what `fit` recommends, and what `deploy` makes of the same flags."""
    has_volume = bool(request.changes.volume)
    plan = planned.planned(planner.model, recommendation, request.changes.env, has_volume=has_volume)
    name = endpoint_name(request.name, planner.model.deployment.model.label)
    named = replace(plan, name=name, image=request.changes.image or "", env=planned.pinned(plan.env, planner.model))
    changed = changes.with_changes(named, request.changes)
    return changes.without_slices(changed, planner.market) if changed.gpus > 1 else changed


def _for_a_model(request: DeployRequest, old: Endpoint | None, market: Market) -> Draft:
    config_file = current(request.changes.env).get("VLLM_CONFIG_FILE", "")
    notes = [f"{config_file} is not on this machine, so it is not checked."] if is_only_on_a_volume(config_file) else []
    if old:
        update = _update_for_a_model(request, old, market)
        return replace(update, notes=notes + update.notes)
    planner = _planner(request, Endpoint(env=request.changes.env), request.plan, market)
    recommendation = planner.recommendation()
    return Draft(new_endpoint(request, planner, recommendation), notes, recommendation.first)


def _update_for_a_model(request: DeployRequest, old: Endpoint, market: Market) -> Draft:
    typed = request.changes.env
    has_another_model = _model_in(old.settings) != _model_in(all_variables(for_planning(typed)))
    stated = _inherited(request, old, has_another_model) | typed
    planner = _planner(request, replace(old, env=stated), _with_the_old_scaling(request.plan, old), market)
    recommendation, plan = _plan_for_an_update(request, planner, old, stated, has_another_model)

    states_a_load = request.plan.demand.is_stated
    env = {name: text for name, text in plan.env.items() if name in stated}
    if states_a_load and "MAX_CONCURRENCY" in plan.env:
        env["MAX_CONCURRENCY"] = plan.env["MAX_CONCURRENCY"]
    if has_another_model and planned.INIT_TIMEOUT not in typed:
        env[planned.INIT_TIMEOUT] = planned.longer_init_timeout(old, planner.model.size_gb)
    keeps_its_pin = "MODEL_REVISION" in current(stated).keys() - current(typed).keys()
    if not keeps_its_pin:
        env = planned.pinned(env, planner.model)
    for name in _PARSERS:  # one that suits the new model too stays as it is
        if (
            name in old.env
            and name not in typed
            and old.env[name] == recommendation.first.plan.options.get(name.lower())
        ):
            env[name] = old.env[name]

    new = planned.updated(old, replace(plan, env=env), states_a_load=states_a_load, has_another_model=has_another_model)
    new = changes.with_changes(changes.with_image(new, request.changes.image), request.changes)
    new = changes.without_slices(new, market) if new.gpus > 1 else new
    dropped_pools = [pool for pool in old.pools if pool not in new.pools]
    if planner.named_pool or not dropped_pools:
        return Draft(new, [], recommendation.first)
    lack = "serve this load" if states_a_load else "hold this model"
    return Draft(
        new, [f"The endpoint leaves {', '.join(dropped_pools)}, which would not {lack}."], recommendation.first
    )


def _model_in(settings: Variables) -> tuple[str, str | None]:
    typed = settings.get("MODEL_NAME", "")
    try:
        reference = parse_reference(typed, "MODEL_NAME")
    except ValueError:
        return typed, None
    return reference.label.lower(), reference.gguf_file


def _inherited(request: DeployRequest, old: Endpoint, has_another_model: bool) -> Variables:
    """Returns the endpoint's variables that stay. A pin goes with its model, and a parser is chosen again."""
    typed = all_variables(for_planning(request.changes.env))
    given_up = {*request.changes.unset, *request.changes.env, "MODEL_NAME"}
    if has_another_model or _names_a_revision(typed):
        given_up.update(_PINS)
    staying = {name: text for name, text in old.env.items() if given_up.isdisjoint([name, *current({name: text})])}
    settings = replace(old, env=staying).settings
    if "MODEL_NAME" in settings and _model_in(settings) != _model_in(typed):
        message = f"The endpoint's arguments name the model {quoted(settings['MODEL_NAME'])}, and would win."
        raise invalid_request(message, f"Take it out of {EXTRA_ARGS}, or out of the start command in RunPod's console.")
    if not has_another_model:
        return staying
    for name in _OF_ONE_MODEL.split():
        if name in settings and name not in typed:
            message = f"The endpoint has {name}, which was set for its old model."
            raise invalid_request(message, since_0_5(f"Add --unset {name}, or give it again with --env {name}=VALUE."))
    return staying | {name: AUTO for name in _PARSERS if name in current(staying)}


def _names_a_revision(settings: Variables) -> bool:
    try:
        return "MODEL_REVISION" in settings or bool(parse_reference(settings["MODEL_NAME"], "MODEL_NAME").revision)
    except ValueError:
        return False


def _planner(request: DeployRequest, stated: Endpoint, plan: PlanRequest, market: Market) -> Planner:
    variables = with_the_way_to_the_hub(stated.readable_variables)
    if not stated.is_queue:
        variables.setdefault("WORKER_MODE", "http")
    try:
        model = read_model(variables, request.changes.image or stated.image, plan.checkpoint_gib)
    except Failure as failure:
        if failure.code != Code.MODEL_GATED:
            raise
        also = "The plan needs it on this machine, even if the endpoint has it as one of RunPod's secrets."
        raise replace(failure, fix=f"{failure.fix} {also}") from None
    return Planner(model, plan, market)


def _with_the_old_scaling(plan: PlanRequest, old: Endpoint) -> PlanRequest:
    asked = plan.scaling
    active_workers = asked.active_workers
    if active_workers is None:  # what its active workers have been told to do is theirs to keep
        active_workers = old.min_workers if old.env.get("START_MODE") == "throughput" else 0
    scaling = replace(asked, idle_timeout_s=asked.idle_timeout_s or old.idle_timeout, active_workers=active_workers)
    return replace(plan, scaling=scaling)


def _plan_for_an_update(
    request: DeployRequest, planner: Planner, old: Endpoint, stated: Variables, has_another_model: bool
) -> tuple[Recommendation, Endpoint]:
    """The endpoint keeps each pool that will do. One that is not known here has not been tried, and stays too."""
    tried = []
    if not planner.named_pool:
        pools = planner.market.allowed(old.pools, old.excluded_cards)
        tried = planner.offers_on(pools, request.plan.gpu.count or old.gpus)
    staying = [offer for offer in tried if _will_do(offer, planner, has_another_model)]
    if staying and planner.request.demand.is_stated:  # the endpoint has one number of workers, for whichever it gets
        most_workers = max(offer.workers for offer in staying)
        staying = [replace(offer, workers=most_workers) for offer in staying]
    recommendation = Recommendation(staying) if staying else planner.recommendation()
    has_volume = changes.with_changes(old, request.changes).has_volume
    plan = planned.planned(planner.model, recommendation, stated, has_volume=has_volume)
    if not staying:
        return recommendation, plan
    unfit = {offer.pool.id for offer in tried} - {offer.pool.id for offer in staying}
    kept_pools = tuple(pool for pool in old.pools if pool not in unfit)
    return recommendation, replace(plan, pools=kept_pools, excluded_cards=old.excluded_cards)


def _will_do(offer: Offer, planner: Planner, has_another_model: bool) -> bool:
    """The model that the endpoint already runs, or one that cannot be read from here, gets the benefit of the doubt."""
    if planner.request.demand.is_stated:
        return offer.serves and not planner.too_long
    if not (has_another_model and planner.model.is_readable):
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
    new = changes.with_changes(new, request.changes)
    if pool or new.gpus != old.gpus:
        new = changes.without_slices(new, market)

    missing = [name for name in request.changes.unset if name not in old.env]
    notes = [f"The endpoint has no variable {name} to remove." for name in missing]
    cuda = cuda_for(new.image)
    if new.image != old.image and changes.with_cuda(new, cuda) != new:
        notes.append(f"The image may need CUDA {cuda}, but the endpoint allows hosts with an older one.")
    return Draft(new, notes)


def _from_a_file(request: DeployRequest, file: EndpointFile, old: Endpoint | None) -> Draft:
    """A file cannot hold a secret, so one that the endpoint has is never lost for the file's lack of it."""
    wanted = changes.with_image(file.endpoint, request.changes.image)
    old_env = old.env if old else {}
    as_it_has_them = {(spelled(name), text): name for name, text in old_env.items()}
    env = {as_it_has_them.get((name, text), name): text for name, text in (wanted.env | request.changes.env).items()}
    _check_kept(
        file.kept, {*env, *old_env, *request.changes.unset}, f"{env.get(EXTRA_ARGS, '')} {old_env.get(EXTRA_ARGS, '')}"
    )
    lacking = {name: text for name, text in old_env.items() if name not in env}
    named = {name: text for name, text in lacking.items() if name in file.kept}
    secrets = {name: text for name, text in lacking.items() if looks_like_a_secret(name, text) and name not in named}
    empty = {name: text for name, text in old_env.items() if not text}  # as a form sends them
    kept = {key: getattr(old, key) for key in KEPT_UNLESS_STATED if old and key not in file.keys}
    new = replace(wanted, name=request.name, env=empty | named | secrets | env, **kept)
    new = _with_its_type(changes.with_changes(new, request.changes), old)
    notes = [f"The secret in {name} stays; --unset {name} removes it." for name in secrets if name in new.env]
    return Draft(new, notes)


def _check_kept(kept: tuple[str, ...], names: set[str], arguments: str) -> None:
    flags = {argument.flag for argument in arguments_in(arguments)}
    for name in kept:
        if name not in names | flags:
            variable = EXTRA_ARGS if name.startswith("-") else name
            fix = f"Pass --env {variable}, put it under `env`, or take it out of `kept`."
            raise invalid_request(f"The file keeps {quoted(name)}, but the endpoint does not have it.", fix)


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
