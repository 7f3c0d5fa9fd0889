"""`vllm-worker fit`. Exits with 1 if the model does not fit; with --json, always with 0."""

import os
from argparse import Namespace
from dataclasses import replace

from vllm_worker.commands import fit_json, fit_text, flags
from vllm_worker.commands.file_writing import write
from vllm_worker.commands.screen import say_json, show
from vllm_worker.config.schema import shipped_schema
from vllm_worker.cost.answer import answer_of
from vllm_worker.cost.planned_model import PlannedModel, read_model
from vllm_worker.cost.planner import Planner
from vllm_worker.endpoint import shell
from vllm_worker.endpoint.drafts import new_endpoint
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.variables import current, for_planning, is_setting, with_the_way_to_the_hub
from vllm_worker.failures import Code, Failure, invalid_request

_OF_ONE_REPO = ("MODEL_REVISION", "QUANTIZATION", "GGUF_FILE", "BASE_MODEL_NAME", "BASE_MODEL_REVISION")


def run(args: Namespace) -> int:
    if args.write and args.json:
        raise invalid_request("--write and --json each give the whole result.", "Pass one of the two.")
    try:
        return _fit(args)
    except Failure as failure:
        if not args.json:
            raise
        say_json(fit_json.of_refusal(failure))
        return 0


def _fit(args: Namespace) -> int:
    changes = flags.changes(args)
    image = changes.image or ""
    if args.write:
        shell.refuse_those_that_were_meant(os.environ, changes.env, {}, ())
        variables = with_the_way_to_the_hub(for_planning(changes.env))
    else:  # nothing leaves this machine, so the shell's settings count
        variables = for_planning(dict(os.environ) | changes.env)
        changes = replace(changes, env=_settings_in_the_shell() | changes.env)
    request = DeployRequest(args.name or "", changes, flags.plan_request(args), has_a_model=True)
    planner = Planner(
        read_model(variables, image, request.plan.checkpoint_gib), request.plan, flags.market(args, image)
    )
    if args.write:
        write(args.write, new_endpoint(request, planner, planner.recommendation()))
        return 0
    if not planner.model.is_readable:
        message = (
            f"{planner.model.deployment.model.name} cannot be read from this machine, so there is no plan and no price."
        )
        raise Failure(Code.MODEL_NOT_FOUND, message, "Run fit where the model is, or on a copy of its config.json.")

    def read_copy(repo: str) -> PlannedModel:
        return read_model(variables | dict.fromkeys(_OF_ONE_REPO, "") | {"MODEL_NAME": repo}, image)

    answer = answer_of(planner, read_copy)
    endpoint = new_endpoint(request, planner, answer.recommendation) if answer.recommendation else None
    if args.json:
        say_json(fit_json.of_answer(answer, endpoint))
        return 0
    show(fit_text.lines(answer, endpoint, is_verbose=args.verbose))
    return int(answer.best.plan.verdict == "no_fit")


def _settings_in_the_shell() -> dict[str, str]:
    """The token reads the model here. An endpoint needs it only if the model is gated."""
    settings = {name: text for name, text in current(os.environ).items() if is_setting(name, shipped_schema())}
    return {name: text for name, text in settings.items() if name != "HF_TOKEN"}
