"""From the flags that `fit` and `deploy` share to a recommendation."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

from vllm_worker.config.deployment import Deployment, read_deployment
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Failure
from vllm_worker.model.parts import find_parts
from vllm_worker.plan import ranking
from vllm_worker.plan.advice import advised_plan
from vllm_worker.plan.hardware import GPU_COUNTS, POOLS, PRICES_AS_OF, Card, Pool, find_pool, pools_in_catalogue
from vllm_worker.plan.ranking import Offer
from vllm_worker.plan.setup import Case, Parallel
from vllm_worker.plan.speed import Load
from vllm_worker.units import GIB


@dataclass(frozen=True)
class Question:
    deployment: Deployment
    case: Case
    load: Load
    pools: Sequence[Pool]
    counts: Sequence[int]
    names_its_gpu: bool
    prices_as_of: str

    def offers(self, case: Case) -> list[Offer]:
        """One for each pool. A named GPU is one worker, as the variables have it, however long its queue."""
        if not self.names_its_gpu:
            return [ranking.offer_of(case, pool, self.load, self.counts) for pool in self.pools]
        return [Offer(case, advised_plan(case), self.pools[0], self.load)]

    def best(self, case: Case) -> Offer:
        return ranking.best_of(self.offers(case))

    @property
    def too_long(self) -> str | None:
        limit = ranking.longest_request(self.case)
        if not limit or self.load.tokens <= limit:
            return None
        return f"A request of {self.load.tokens:,} tokens would be refused: the context ends at {limit:,}."

    @property
    def notes(self) -> list[str]:
        guess = "The weights' size is estimated from config.json; --checkpoint-gib gives the real one."
        notes = [self.too_long, guess if self.case.metadata.checkpoint.weights.guessed else None]
        return [*filter(None, notes), *self.deployment.notes]


def read_question(args: Namespace, environ: Mapping[str, str]) -> Question:
    schema = _schema(environ)
    deployment = read_deployment({**environ, **({"MODEL_NAME": args.model} if args.model else {})}, schema, baked=False)
    pools, prices_as_of = (_catalogue(), str(date.today())) if args.live_prices else (POOLS, PRICES_AS_OF)
    named = _named_pool(args, pools)
    size_bytes = args.checkpoint_gib and int(args.checkpoint_gib * GIB)
    metadata = find_parts(deployment, planning_only=True, size_bytes=size_bytes).metadata
    if metadata.checkpoint.weights.guessed and metadata.checkpoint.shape is None and metadata.checkpoint.config:
        raise Failure(
            "unsupported_model", "There are no weights, and config.json gives no size.", "Pass --checkpoint-gib."
        )
    count = args.gpus or Parallel.of(deployment.options).gpus
    case = Case.of(deployment, metadata, (named or pools[0]).hardware(count), schema)
    usual = ranking.default_load(case)
    load = replace(
        usual,
        users=args.users,
        input_tokens=args.input_tokens or usual.input_tokens,
        output_tokens=args.output_tokens or usual.output_tokens,
        least_tokens_per_s=args.min_tokens_per_s,
    )
    counts = (count,) if args.gpus or count > 1 else GPU_COUNTS
    return Question(deployment, case, load, [named] if named else pools, counts, bool(named), prices_as_of)


def _schema(environ: Mapping[str, str]) -> Schema:
    """The plan is for the image, which has the plugins. An engine here adds its flags and architectures."""
    try:
        installed = Installation.find(environ).stored_schema()
    except Failure:
        installed = None
    return (installed or shipped_schema()).as_in_image()


def _catalogue() -> Sequence[Pool]:
    from vllm_worker.tools.runpod_api import RunPodApi

    with RunPodApi() as api:
        if pools := pools_in_catalogue(api.gpus()):
            return pools
    raise Failure("invalid_config", "RunPod's catalogue has no pool of known cards.", "Leave out --live-prices.")


def _named_pool(args: Namespace, pools: Sequence[Pool]) -> Pool | None:
    if args.gpu_memory_gib:
        return Pool("", None, (Card("GPU", args.gpu_memory_gib, args.compute_capability or 8.0),))
    if args.compute_capability:
        raise Failure(
            "invalid_config", "--compute-capability goes with --gpu-memory-gib.", "Pass both, or --gpu alone."
        )
    try:
        return find_pool(args.gpu, pools) if args.gpu else None
    except ValueError as known:
        fix = f"Name {known}; or pass --gpu-memory-gib and --compute-capability."
        raise Failure("invalid_config", f"The GPU {args.gpu!r} is not known.", fix) from None
