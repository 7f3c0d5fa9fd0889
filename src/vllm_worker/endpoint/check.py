"""The worker's own checks, for an endpoint as it would be: with its image, on each of its cards, and with its disk."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_worker.config import images
from vllm_worker.config.deployment import read_deployment, worker_settings
from vllm_worker.config.references import is_only_on_a_volume
from vllm_worker.config.schema import shipped_schema
from vllm_worker.cost import bill
from vllm_worker.cost.market import Market, too_many_gpus
from vllm_worker.cost.planned_model import PlannedModel, read_model
from vllm_worker.endpoint.cached_model import caches_its_model
from vllm_worker.endpoint.planned import disk_gb
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.variables import current, is_reference, with_the_way_to_the_hub
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.fit.advice import advised_plan
from vllm_worker.fit.hardware import Card, empty_cards
from vllm_worker.fit.verdict import make_plan

Reading = PlannedModel | Failure | None  # None if the endpoint names no model


@dataclass(frozen=True)
class Checker:
    market: Market
    volume_gb: Mapping[str, int]  # by id, as far as it is known
    checkpoint_gib: float | None = None

    def read(self, endpoint: Endpoint) -> Reading:
        """Goes by the endpoint's own variables. The shell gives only its way to the Hub."""
        if "MODEL_NAME" not in endpoint.settings:
            return None
        variables = with_the_way_to_the_hub(endpoint.readable_variables)
        try:
            return read_model(variables, endpoint.image, self.checkpoint_gib)
        except Failure as failure:
            return failure

    def check(self, new: Endpoint, reading: Reading, old: Endpoint | None) -> list[str]:
        """Raises the first certain flaw that the endpoint does not have already. Returns what is in doubt."""
        _check_scaling(new, old)
        self._check_gpus(new, old)
        if reading is None:
            return ["No model is named, so the image or a file on the volume must name one."]
        flaws = list(self.flaws(new, reading))
        certain = [flaw for flaw in flaws if _is_certain(flaw, new)]
        if certain and old:
            known = {flaw.message for flaw in self.flaws(old, reading if old == new else self.read(old))}
            certain = [flaw for flaw in certain if flaw.message not in known]
        if certain:
            raise certain[0]
        return [f"The plan could not be confirmed. {flaw.message}" for flaw in flaws[:1]]

    def _check_gpus(self, new: Endpoint, old: Endpoint | None) -> None:
        for pool in self.market.allowed(new.pools):
            is_as_before = old and old.gpus == new.gpus and pool.id in old.pools
            if new.gpus > pool.most_gpus and not is_as_before:
                raise too_many_gpus(pool)

    def flaws(self, endpoint: Endpoint, reading: Reading) -> Iterator[Failure]:
        if isinstance(reading, Failure):
            yield reading
        if not isinstance(reading, PlannedModel):
            return
        for pool in self.market.allowed(endpoint.pools, endpoint.excluded_cards):
            for card in sorted(pool.cards, key=lambda card: card.usable_gib):
                flaw = _flaw_on(card, endpoint.gpus, reading)
                if flaw:
                    yield replace(flaw, message=f"On {pool.id}: {flaw.message}")
        yield from self._lack_of_room(endpoint, reading.size_gb)

    def _lack_of_room(self, endpoint: Endpoint, model_gb: float) -> Iterator[Failure]:
        if lacks_disk(endpoint, model_gb):
            message = f"The container's disk has {endpoint.disk_gb} GB, but the model takes {model_gb:.1f} GB."
            fix = f"Set `disk_gb: {disk_gb(model_gb, has_volume=False)}` in the file, or leave it out."
            yield Failure(Code.DISK_FULL, message, fix)
        for volume in endpoint.volumes:
            size_gb = self.volume_gb.get(volume)
            if size_gb is not None and size_gb < model_gb:
                message = f"The volume {volume} has {size_gb} GB, but the model takes {model_gb:.1f} GB."
                fix = f"Enlarge it to {bill.volume_gb(model_gb)} GB in RunPod's console, or do without: --volume none."
                yield Failure(Code.DISK_FULL, message, fix)


def lacks_disk(endpoint: Endpoint, model_gb: float) -> bool:
    return 0 < endpoint.disk_gb < model_gb and not (endpoint.has_volume or caches_its_model(endpoint))


def _flaw_on(card: Card, gpus: int, model: PlannedModel) -> Failure | None:
    if card.is_slice and gpus > 1:
        failure = make_plan(model.case_on(empty_cards(card, 1))).failure
        fix = f"A model cannot be spread over MIG slices. Add {card.runpod_id} to `excluded_cards`."
        return failure and replace(failure, fix=fix)
    return advised_plan(model.case_on(empty_cards(card, gpus))).failure


def _check_scaling(new: Endpoint, old: Endpoint | None) -> None:
    if new.min_workers > new.max_workers:
        message = f"The endpoint would have {new.min_workers} active workers, but {new.max_workers} at most."
        raise invalid_request(message, "Lower the least number of workers, or raise the most.")
    if old and old.is_queue != new.is_queue:
        message = f"{old.name} is a {'queue' if old.is_queue else 'load balancer'}, which cannot be changed."
        raise invalid_request(message, "Give the endpoint another name.")


def _is_certain(flaw: Failure, endpoint: Endpoint) -> bool:
    """A worker has its own network, its image's folders and its volume, and can read RunPod's secrets."""
    if flaw.retryable:
        return False
    if flaw.code != Code.INVALID_CONFIG and worker_settings(endpoint.readable_variables).fit_check != "enforce":
        return False
    if flaw.code not in (Code.MODEL_GATED, Code.MODEL_NOT_FOUND):
        return True
    has_secret_token = is_reference(current(endpoint.env).get("HF_TOKEN", ""))
    names_a_folder = endpoint.settings["MODEL_NAME"].startswith("/")
    return not (endpoint.has_volume or endpoint.cached_model or has_secret_token or names_a_folder)


def served_names(endpoint: Endpoint) -> list[str]:
    """Returns none where they cannot be known from here."""
    env = current(endpoint.env)
    is_named_elsewhere = is_reference(env.get("OPENAI_SERVED_MODEL_NAME_OVERRIDE", "") + env.get("VLLM_EXTRA_ARGS", ""))
    if is_named_elsewhere or is_only_on_a_volume(env.get("VLLM_CONFIG_FILE", "")):
        return []
    with contextlib.suppress(Failure):
        schema = shipped_schema(images.named_by(endpoint.image) or images.DEFAULT).as_in_image()
        return read_deployment(endpoint.readable_variables, schema, baked=False).served_names
    return []
