"""From the flags that `fit` and `deploy` share to a recommendation."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from vllm_worker.config import images
from vllm_worker.config.deployment import Deployment, read_deployment
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.values import unquote
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Code, Failure
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.parts import find_parts
from vllm_worker.plan.advice import advised_plan
from vllm_worker.plan.hardware import GPU_COUNTS, POOLS, PRICES_AS_OF, Card, Pool, find_pool, pools_in_catalogue
from vllm_worker.plan.setup import Parallel, Setup
from vllm_worker.tools import ranking
from vllm_worker.tools.ranking import Offer
from vllm_worker.tools.speed import Load
from vllm_worker.units import GIB


@dataclass(frozen=True)
class Requirements:
    deployment: Deployment
    setup: Setup
    load: Load
    pools: Sequence[Pool]
    counts: Sequence[int]
    names_its_gpu: bool
    prices_as_of: str
    image: images.Image
    cuda: str  # the least that a host must have
    image_note: str | None

    def offers(self, setup: Setup) -> list[Offer]:
        """Returns one for each pool. A named GPU is one worker, as the variables have it, however long its queue."""
        if not self.names_its_gpu:
            return [ranking.offer_of(setup, pool, self.load, self.counts) for pool in self.pools]
        return [Offer(setup, advised_plan(setup), self.pools[0], self.load)]

    def best(self, setup: Setup) -> Offer:
        return ranking.best_of(self.offers(setup))

    @property
    def too_long(self) -> str | None:
        limit = ranking.longest_request(self.setup)
        if not limit or self.load.tokens <= limit:
            return None
        return f"A request of {self.load.tokens:,} tokens would be refused: the context ends at {limit:,}."

    @property
    def notes(self) -> list[str]:
        guess = "The weights' size is estimated from config.json; --checkpoint-gib gives the real one."
        notes = [self.image_note, self.too_long, guess if self.setup.metadata.checkpoint.weights.guessed else None]
        return [*filter(None, notes), *self.deployment.notes]


def read_requirements(args: Namespace, environ: Mapping[str, str]) -> Requirements:
    environ = {**environ, "MODEL_NAME": args.model} if args.model else environ
    reference = unquote(getattr(args, "image", None) or "")
    named_image = images.named_by(reference)
    image = named_image or images.DEFAULT
    schema = _schema_of(image, environ)
    deployment = read_deployment(environ, schema, baked=False)
    pools = _catalogue() if args.live_prices else POOLS
    named_pool = _named_pool(args, pools)
    size_bytes = args.checkpoint_gib and int(args.checkpoint_gib * GIB)
    metadata = find_parts(deployment, planning_only=True, size_bytes=size_bytes).metadata
    checkpoint = metadata.checkpoint
    if checkpoint.weights.guessed and checkpoint.shape is None and checkpoint.config:
        message = "There are no weights, and config.json gives no size."
        raise Failure(Code.UNSUPPORTED_MODEL, message, "Pass --checkpoint-gib.")

    needed = images.needed_for(checkpoint.architectures)
    image_note = None
    if needed and needed is not image and not images.implements(schema.architectures, checkpoint.architectures):
        image_note = _why_it_needs(needed, checkpoint)
        if named_image is None:
            image = needed
            schema = _schema_of(image, environ)
            deployment = read_deployment(environ, schema, baked=False)
        elif deployment.settings.fit_check == "enforce":
            fix = f"Pass --image {_retagged(reference, needed)}. FIT_CHECK=warn tries this one all the same."
            raise Failure(Code.UNSUPPORTED_MODEL, image_note, fix)

    count = args.gpus or Parallel.of(deployment.options).gpus
    setup = Setup.of(deployment, metadata, (named_pool or pools[0]).hardware(count), schema)
    older_cuda = re.search(r"-cu(\d\d)(\d)\b", reference)
    return Requirements(
        deployment,
        setup,
        _load(args, ranking.default_load(setup)),
        pools=[named_pool] if named_pool else pools,
        counts=(count,) if args.gpus or count > 1 else GPU_COUNTS,
        names_its_gpu=bool(named_pool),
        prices_as_of=str(date.today()) if args.live_prices else PRICES_AS_OF,
        image=image,
        cuda=f"{older_cuda[1]}.{older_cuda[2]}" if older_cuda else image.cuda,
        image_note=image_note,
    )


def _load(args: Namespace, usual: Load) -> Load:
    return Load(
        users=args.users,
        input_tokens=args.input_tokens or usual.input_tokens,
        output_tokens=args.output_tokens or usual.output_tokens,
        least_tokens_per_s=args.min_tokens_per_s,
    )


def _schema_of(image: images.Image, environ: Mapping[str, str]) -> Schema:
    """The plan is for the image, which has the plugins. An engine here knows more, unless it is of the other image."""
    try:
        installed = Installation.find(environ).stored_schema()
    except Failure:
        installed = None
    stands_for = images.NEXT if installed and installed.version == images.NEXT.vllm else images.DEFAULT
    return (installed if installed and stands_for is image else shipped_schema(image)).as_in_image()


def _why_it_needs(image: images.Image, checkpoint: Checkpoint) -> str:
    return f"The architecture {checkpoint.architectures[0]} needs {image}. Its hosts need CUDA {image.cuda} or later."


def _retagged(reference: str, image: images.Image) -> str:
    return re.sub(r"(-cu\d+|-vllm[\d.]+)?(@.*)?$", image.tag_suffix, reference, count=1)


def _catalogue() -> Sequence[Pool]:
    from vllm_worker.tools.runpod_api import RunPodApi  # its HTTP client is slow to import

    with RunPodApi() as api:
        pools = pools_in_catalogue(api.gpus())
    if not pools:
        raise Failure(Code.INVALID_CONFIG, "RunPod's catalogue has no pool of known cards.", "Leave out --live-prices.")
    return pools


def _named_pool(args: Namespace, pools: Sequence[Pool]) -> Pool | None:
    if args.gpu_memory_gib:
        return Pool("", None, (Card("GPU", args.gpu_memory_gib, args.compute_capability or 8.0),))
    if args.compute_capability:
        raise Failure(
            Code.INVALID_CONFIG, "--compute-capability goes with --gpu-memory-gib.", "Pass both, or --gpu alone."
        )
    try:
        return find_pool(args.gpu, pools) if args.gpu else None
    except ValueError as known:
        fix = f"Name {known}; or pass --gpu-memory-gib and --compute-capability."
        raise Failure(Code.INVALID_CONFIG, f"The GPU {args.gpu!r} is not known.", fix) from None
