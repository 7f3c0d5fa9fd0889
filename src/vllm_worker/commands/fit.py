"""`vllm-worker fit`. Exits with 1 if the model does not fit; with --json, always with 0."""

import json
import os
from argparse import Namespace

from vllm_worker.commands import fit_json, fit_text, flags
from vllm_worker.commands.screen import show
from vllm_worker.cost.answer import answer_of
from vllm_worker.cost.planned_model import PlannedModel, read_model
from vllm_worker.cost.planner import Planner
from vllm_worker.endpoint import file
from vllm_worker.endpoint.drafts import new_endpoint
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.variables import for_planning
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.logs import redact

_OF_ONE_REPO = ("MODEL_REVISION", "QUANTIZATION", "GGUF_FILE")


def run(args: Namespace) -> int:
    if args.write and args.json:
        raise invalid_request("--write and --json each give the whole result.", "Pass one of the two.")
    try:
        return _fit(args)
    except Failure as failure:
        if not args.json:
            raise
        print(redact(json.dumps(fit_json.of_refusal(failure), indent=2)))
        return 0


def _fit(args: Namespace) -> int:
    settings = flags.all_settings(args) if args.write else dict(os.environ) | flags.typed_settings(args)
    request = DeployRequest(args.name or "", flags.changes(args), flags.plan_request(args), settings=settings)
    image = request.changes.image or ""
    variables = for_planning(settings)
    market = flags.market(args, image)
    planner = Planner(read_model(variables, image, request.plan.checkpoint_gib), request.plan, market)
    if args.write:
        file.write(args.write, new_endpoint(request, planner, planner.recommendation()), planner.model.commit)
        return 0

    def read_copy(repo: str) -> PlannedModel:
        return read_model(variables | dict.fromkeys(_OF_ONE_REPO, "") | {"MODEL_NAME": repo}, image)

    answer = answer_of(planner, read_copy)
    endpoint = new_endpoint(request, planner, answer.recommendation) if answer.recommendation else None
    if args.json:
        print(redact(json.dumps(fit_json.of_answer(answer, endpoint), indent=2)))
        return 0
    show(fit_text.lines(answer, endpoint, is_verbose=args.verbose))
    return int(answer.best.plan.verdict == "no_fit")
