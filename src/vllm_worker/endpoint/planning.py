"""From the flags that `fit` and `deploy` share to a recommendation."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

from vllm_worker.config import images
from vllm_worker.config.deployment import Deployment, read_deployment
from vllm_worker.config.references import is_only_on_a_volume
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.values import unquote
from vllm_worker.cost import bill, ranking
from vllm_worker.cost.ranking import Offer
from vllm_worker.cost.speed import Load
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.variables import Variables, for_planning, is_setting
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.parts import find_parts
from vllm_worker.model.source import Folder, ObjectStore, Source
from vllm_worker.plan.advice import advised_plan
from vllm_worker.plan.hardware import GPU_COUNTS, POOLS, PRICES_AS_OF, Card, Pool, find_pool, pools_in_catalogue
from vllm_worker.plan.setup import Parallel, Setup
from vllm_worker.plan.verdict import make_plan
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
    usage: bill.Usage | None
    source: Source  # of the model
    unread_settings: Variables  # which only a worker can make use of

    @property
    def commit(self) -> str | None:
        """The revision of the Hub's repo that was planned."""
        commit = self.source.path.name if isinstance(self.source, Folder) else getattr(self.source, "commit", None)
        return None if self.deployment.model.is_path else commit

    @property
    def sees_the_model(self) -> bool:
        return not isinstance(self.source, ObjectStore)

    def offers(self, setup: Setup) -> list[Offer]:
        """Returns one for each pool. A named GPU is one worker, as the variables have it, however long its queue."""
        if not self.names_its_gpu:
            return [ranking.offer_of(setup, pool, self.load, self.counts, self.usage) for pool in self.pools]
        return [Offer(setup, advised_plan(setup), self.pools[0], self.load, usage=self.usage)]

    def best(self, setup: Setup) -> Offer:
        return ranking.best_of(self.offers(setup))

    def choice(self) -> Offer:
        """Returns what to deploy. Raises Failure if there is nothing to recommend."""
        if not (self.sees_the_model or self.names_its_gpu):
            message = f"{self.deployment.model.name} cannot be read from this machine, so no GPU can be chosen for it."
            raise invalid_request(message, "Name one with --gpu. Running fit on a copy of its config.json shows which.")
        offer = ranking.with_enough_workers(self.best(self.setup))
        if offer.plan.failure:
            raise offer.plan.failure
        if not offer.pool.id:
            fix = "Name a pool with --gpu, or pass --live-prices to read the pools from RunPod."
            raise invalid_request(f"No pool is known for {offer.setup.hardware.name}.", fix)
        if self.too_long:
            raise Failure(Code.CONTEXT_DOES_NOT_FIT, self.too_long, "Lower --input-tokens or --output-tokens.")
        if not (offer.serves or self.names_its_gpu):
            fix = "Lower --users or --min-tokens-per-s, or take the nearest with --gpu and --gpus."
            raise invalid_request(f"No pool serves this load well. The nearest is {offer.name}.", fix)
        return offer

    def offers_on(self, endpoint: Endpoint, gpus: int) -> list[Offer]:
        """Returns one for each of the endpoint's pools that is known here, as its workers would plan it."""
        offers = []
        for pool in (pool for pool_id in endpoint.pools for pool in self.pools if pool.id == pool_id):
            cards = [card for card in pool.cards if card.runpod_id not in endpoint.excluded_cards]
            if cards:
                there = replace(self.setup, hardware=pool.only(cards).hardware(gpus))
                offers.append(Offer(there, make_plan(there), pool.only(cards), self.load, usage=self.usage))
        return offers

    @property
    def too_long(self) -> str | None:
        limit = ranking.longest_request(self.setup)
        if not limit or self.load.tokens <= limit:
            return None
        return f"A request of {self.load.tokens:,} tokens would be refused: the context ends at {limit:,}."

    @property
    def notes(self) -> list[str]:
        guess = "The weights' size is estimated from config.json; --checkpoint-gib gives the real one."
        is_guessed = self.sees_the_model and self.setup.metadata.checkpoint.weights.guessed
        notes = [self.image_note, self.too_long, guess if is_guessed else None]
        deployment = self.deployment
        paths = [*(part.name for part in deployment.references), self.unread_settings.get("VLLM_CONFIG_FILE", "")]
        notes += [
            f"{path} is not on this machine, so it is not checked." for path in paths if is_only_on_a_volume(path)
        ]
        return [*filter(None, notes), *deployment.notes]


def read_requirements(args: Namespace, environ: Mapping[str, str]) -> Requirements:
    given = {**environ, "MODEL_NAME": args.model} if args.model else environ
    environ = for_planning(given)
    reference = unquote(getattr(args, "image", None) or "")
    named_image = images.named_by(reference)
    image = named_image or images.DEFAULT
    schema = _schema_of(image, environ)
    deployment = read_deployment(environ, schema, baked=False)
    pools = _catalogue() if args.live_prices else POOLS
    named = _named_pool(args, pools)
    size_bytes = args.checkpoint_gib and int(args.checkpoint_gib * GIB)
    parts = find_parts(deployment, planning_only=True, size_bytes=size_bytes)
    metadata = parts.metadata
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
    setup = Setup.of(deployment, metadata, (named or pools[0]).hardware(count), schema)
    setup = replace(setup, is_serverless=True, never_stops=bool(args.min_workers))
    return Requirements(
        deployment,
        setup,
        _load(args, ranking.default_load(setup)),
        pools=[named] if named else pools,
        counts=(count,) if args.gpus or count > 1 else GPU_COUNTS,
        names_its_gpu=bool(named),
        prices_as_of=str(date.today()) if args.live_prices else PRICES_AS_OF,
        image=image,
        cuda=cuda_for(reference, image),
        image_note=image_note,
        usage=_usage(args),
        source=parts.model.source,
        unread_settings={
            name: text for name, text in given.items() if environ.get(name) != text and is_setting(name, schema)
        },
    )


def cuda_for(reference: str, otherwise: images.Image = images.DEFAULT) -> str:
    """Returns the least version that a host must have for this image."""
    older = re.search(r"-cu(\d\d)(\d)\b", reference)
    return f"{older[1]}.{older[2]}" if older else (images.named_by(reference) or otherwise).cuda


def states_a_load(args: Namespace) -> bool:
    return any((args.users, args.input_tokens, args.output_tokens, args.min_tokens_per_s, args.requests_per_day))


def _usage(args: Namespace) -> bill.Usage | None:
    if not args.requests_per_day:
        return None
    return bill.Usage(
        args.requests_per_day,
        idle_timeout_s=args.idle_timeout or Endpoint.idle_timeout,
        active_workers=args.min_workers or 0,
        source="volume" if args.volume else "hub",
        has_flashboot=args.flashboot != "off",
    )


def _load(args: Namespace, usual: Load) -> Load:
    load = Load(
        users=args.users or usual.users,
        input_tokens=args.input_tokens or usual.input_tokens,
        output_tokens=args.output_tokens or usual.output_tokens,
        least_tokens_per_s=args.min_tokens_per_s or 0,
        cached_tokens=args.cached_tokens or 0,
    )
    if load.cached_tokens > load.input_tokens:
        message = f"--cached-tokens is a part of the prompt, which has only {load.input_tokens:,} tokens."
        raise invalid_request(message, "Give the whole prompt's length with --input-tokens.")
    return load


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
    from vllm_worker.endpoint.api import RunPodApi  # its HTTP client is slow to import

    with RunPodApi() as api:
        pools = pools_in_catalogue(api.gpus())
    if not pools:
        raise Failure(Code.INVALID_CONFIG, "RunPod's catalogue has no pool of known cards.", "Leave out --live-prices.")
    return pools


def named_pool(args: Namespace) -> Pool | None:
    return _named_pool(args, _catalogue() if args.live_prices else POOLS)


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
