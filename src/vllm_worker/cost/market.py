"""The pools that can be had, at RunPod's prices of today or at those that are built in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vllm_worker.cost.request import GpuRequest
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.hardware import POOLS, PRICES_AS_OF, UNNAMED_POOLS, Card, Pool, find_pool


@dataclass(frozen=True)
class Market:
    pools: Sequence[Pool] = POOLS
    note: str = f"Prices are of {PRICES_AS_OF}."

    def named(self, gpu: GpuRequest) -> Pool | None:
        if gpu.memory_gib:
            return Pool("", None, (Card("GPU", gpu.memory_gib, gpu.capability or 8.0),))
        if gpu.capability:
            message = "--compute-capability goes with --gpu-memory-gib."
            raise Failure(Code.INVALID_CONFIG, message, "Pass both, or --gpu alone.")
        if not gpu.name:
            return None
        try:
            return find_pool(gpu.name, list(self._by_id.values()))
        except ValueError as known:
            fix = f"Name {known}; or pass --gpu-memory-gib and --compute-capability."
            raise Failure(Code.INVALID_CONFIG, f"The GPU {gpu.name!r} is not known.", fix) from None

    def allowed(self, pool_ids: Sequence[str], excluded_cards: Collection[str] = ()) -> list[Pool]:
        """Returns what is left of an endpoint's pools, as far as they are known here."""
        allowed = []
        for pool in filter(None, map(self._by_id.get, pool_ids)):
            cards = [card for card in pool.cards if card.runpod_id not in excluded_cards]
            if cards:
                allowed.append(pool.only(cards))
        return allowed

    def pool_of(self, card_id: str) -> str | None:
        for pool in (*self.pools, *POOLS, *UNNAMED_POOLS):
            if any(card.runpod_id == card_id for card in (*pool.cards, *pool.excluded)):
                return pool.id
        return None

    @property
    def _by_id(self) -> dict[str, Pool]:
        return {pool.id: pool for pool in (*POOLS, *self.pools)}


def too_many_gpus(pool: Pool) -> Failure:
    message = f"RunPod gives a worker of {pool.id} at most {pool.most_gpus} GPUs."
    return Failure(Code.INVALID_CONFIG, message, "Ask for fewer, or for a pool of larger cards.")
