"""Quantized copies of a model on the Hub, by name, where the model itself does not fit or costs much more."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from vllm_worker.cost.alternatives import Alternative
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import PlannedModel
from vllm_worker.cost.planner import Planner
from vllm_worker.failures import Failure
from vllm_worker.fit.advice import with_four_bits

# Beside a model's own publisher. Anyone can call a repo a copy, and a checkpoint is trusted like code.
KNOWN_PUBLISHERS = ("RedHatAI", "nvidia", "Intel", "hugging-quants", "unsloth", "QuantTrio", "cyankiwi")
_FOR_OTHER_ENGINES = re.compile(r"gguf|mlx|onnx|openvino|-ov$|exl\d|bnb|litert|coreml", re.IGNORECASE)
_MUCH_CHEAPER = 0.7
_MAX_PLANNED = 6
_MAX_NAMED = 3

ReadRepo = Callable[[str], PlannedModel]  # with the same settings as the model


def working_copies(planner: Planner, best: Offer, read: ReadRepo) -> list[Alternative]:
    """A Hub that gives no answer gives no copies."""
    four_bit = with_four_bits(planner.case)
    if not (planner.model.is_on_the_hub and four_bit and _is_a_way_out(planner.best(four_bit), best)):
        return []
    from vllm_worker.model.hub import quantized_copies  # slow to import

    repo = planner.model.deployment.model.name
    token = planner.model.deployment.settings.hf_token
    names = trusted(repo, quantized_copies(repo, token.get_secret_value() if token else None))

    def plan(name: str) -> Alternative | None:
        try:
            copy = replace(planner, model=read(name))
        except Failure:
            return None
        offer = copy.best(copy.case)
        is_the_same_model = copy.model.metadata.checkpoint.model_type == planner.model.metadata.checkpoint.model_type
        if not (is_the_same_model and _is_a_way_out(offer, best)):
            return None
        return Alternative("A quantized copy", {"model_name": name}, offer)

    with ThreadPoolExecutor(_MAX_PLANNED) as threads:
        working = list(filter(None, threads.map(plan, names[:_MAX_PLANNED])))
    return sorted(working, key=lambda copy: copy.offer.price)[:_MAX_NAMED]


def trusted(repo: str, names: list[str]) -> list[str]:
    """Puts those of the model's own publisher first, and leaves out those of strangers."""
    publishers = [name.lower() for name in (_publisher(repo), *KNOWN_PUBLISHERS)]
    known = [name for name in names if _publisher(name) in publishers and not _FOR_OTHER_ENGINES.search(name)]
    return sorted(known, key=lambda name: _publisher(name) != _publisher(repo))


def _publisher(repo: str) -> str:
    return repo.partition("/")[0].lower()


def _is_a_way_out(offer: Offer, best: Offer) -> bool:
    if not offer.serves:
        return False
    return not best.serves or offer.price < _MUCH_CHEAPER * best.price
