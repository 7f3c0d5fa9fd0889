"""The machine that a plan is for, and RunPod's cards and pools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vllm_worker.config.values import did_you_mean
from vllm_worker.units import GIB


@dataclass(frozen=True)
class Rates:
    """A card's peaks, from its data sheet."""

    memory_gb_s: float
    fp16_tflops: float  # dense, with float32 sums
    link_gb_s: float  # to another card, one way


@dataclass(frozen=True)
class Hardware:
    name: str
    total_bytes: int  # of the smallest GPU; on a CPU, the host's memory
    free_bytes: int
    count: int = 1
    capability: float = 8.0
    device: Literal["cuda", "cpu"] = "cuda"
    host_ram_bytes: int | None = None  # None when planning for a machine that is not this one
    shared_memory_bytes: int | None = None
    rates: Rates | None = None
    idle_slices: int = 0  # further MIG slices of the worker, which no process can use beside the first

    @property
    def architecture(self) -> int:
        """The capability as compilers write it, such as 89."""
        return round(10 * self.capability)


@dataclass(frozen=True)
class Card:
    name: str
    usable_gib: float  # what CUDA reports, which is less than the number on the box
    capability: float
    runpod_id: str = ""
    rates: Rates | None = None

    @property
    def is_slice(self) -> bool:
        return " MIG " in self.runpod_id

    @property
    def starts_slowly(self) -> bool:
        """vLLM's FlashAttention has no machine code for sm_120, so the driver compiles it at a host's first start."""
        return self.capability >= 12


@dataclass(frozen=True)
class Pool:
    id: str
    usd_per_second: float | None
    cards: tuple[Card, ...]
    excluded: tuple[Card, ...] = ()
    sold_out: tuple[Card, ...] = ()  # as RunPod's catalogue has it just now

    @property
    def most_gpus(self) -> int:
        return 2 if self.id == "ADA_32_PRO" else max(GPU_COUNTS)

    @property
    def is_sold_out(self) -> bool:
        return all(card in self.sold_out for card in self.cards)

    def only(self, cards: Sequence[Card]) -> "Pool":
        left_out = tuple(card for card in self.cards if card not in cards)
        return replace(self, cards=tuple(cards), excluded=self.excluded + left_out)

    def without_slices(self) -> "Pool":
        whole = [card for card in self.cards if not card.is_slice]
        return self.only(whole) if whole else self

    def hardware(self, count: int = 1) -> Hardware:
        """A worker can land on any card of its pool, so the plan is for the worst of them."""
        rates = [card.rates for card in self.cards if card.rates]
        worst = Card(
            self.id if self.cards[1:] else self.cards[0].name,
            min(card.usable_gib for card in self.cards),
            min(card.capability for card in self.cards),
            rates=min(rates, key=lambda each: each.memory_gb_s, default=None),
        )
        return empty_cards(worst, count)

    def usd_per_hour(self, count: int) -> float | None:
        return self.usd_per_second and round(self.usd_per_second * 3600 * count, 2)


def empty_cards(card: Card, count: int) -> Hardware:
    size_bytes = int(card.usable_gib * GIB)
    return Hardware(card.name, size_bytes, size_bytes, count, card.capability, rates=card.rates)


def _pool(pool_id: str, usd_per_hour: float, *cards: Card) -> Pool:
    return Pool(pool_id, usd_per_hour / 3600, cards)


PRICES_AS_OF = "November 2026"
GPU_COUNTS = (1, 2, 4, 8)
_BLACKWELL_4500 = "NVIDIA RTX PRO 4500 Blackwell"
_BLACKWELL_6000 = "NVIDIA RTX PRO 6000 Blackwell"
# Sizes are the smallest seen in public start-up logs; a card with no log has that of its nearest kin. A slice has
# its share of the card's rates, and a little less than its share of the memory. Cheapest first.
POOLS = (
    _pool(
        "AMPERE_16",
        0.58,
        Card("RTX A4000", 15.59, 8.6, "NVIDIA RTX A4000", Rates(448, 77, 32)),
        Card("RTX A4500", 19.5, 8.6, "NVIDIA RTX A4500", Rates(640, 95, 32)),
        Card("RTX 4000 Ada", 19.5, 8.9, "NVIDIA RTX 4000 Ada Generation", Rates(360, 107, 32)),
        Card("RTX 2000 Ada", 15.59, 8.9, "NVIDIA RTX 2000 Ada Generation", Rates(224, 48, 16)),
    ),
    _pool(
        "AMPERE_24",
        0.75,
        Card("L4", 22.03, 8.9, "NVIDIA L4", Rates(300, 121, 32)),
        Card("RTX A5000", 23.55, 8.6, "NVIDIA RTX A5000", Rates(768, 111, 32)),
        Card("RTX 3090", 23.58, 8.6, "NVIDIA GeForce RTX 3090", Rates(936, 71, 32)),
        Card("MIG 1g.24gb", 23.0, 12.0, f"{_BLACKWELL_6000} Server Edition MIG 1g.24gb", Rates(399, 117, 64)),
    ),
    _pool(
        "BLACKWELL_32",
        1.15,
        Card("RTX PRO 4500", 31.34, 12.0, _BLACKWELL_4500, Rates(800, 203, 64)),
        Card("RTX PRO 4500 Server", 31.34, 12.0, f"{_BLACKWELL_4500} Server Edition", Rates(800, 203, 64)),
        Card("MIG 1g.34gb", 30.5, 10.3, "NVIDIA B300 SXM6 AC MIG 1g.34gb", Rates(962, 321, 64)),
    ),
    _pool(
        "AMPERE_48",
        1.224,
        Card("A40", 44.35, 8.6, "NVIDIA A40", Rates(696, 150, 32)),
        Card("RTX A6000", 47.4, 8.6, "NVIDIA RTX A6000", Rates(768, 155, 32)),
    ),
    _pool("ADA_24", 1.34, Card("RTX 4090", 23.52, 8.9, "NVIDIA GeForce RTX 4090", Rates(1008, 165, 32))),
    _pool("ADA_32_PRO", 1.89, Card("RTX 5090", 31.34, 12.0, "NVIDIA GeForce RTX 5090", Rates(1792, 210, 64))),
    _pool(
        "ADA_48_PRO",
        1.89,
        Card("L40S", 44.39, 8.9, "NVIDIA L40S", Rates(864, 362, 32)),
        Card("L40", 44.35, 8.9, "NVIDIA L40", Rates(864, 181, 32)),
        Card("RTX 6000 Ada", 47.48, 8.9, "NVIDIA RTX 6000 Ada Generation", Rates(960, 364, 32)),
        Card("MIG 2g.48gb", 46.0, 12.0, f"{_BLACKWELL_6000} Server Edition MIG 2g.48gb", Rates(798, 234, 64)),
    ),
    _pool(
        "AMPERE_80",
        2.99,
        Card("A100", 79.25, 8.0, "NVIDIA A100-SXM4-80GB", Rates(2039, 312, 300)),
        Card("A100 PCIe", 79.25, 8.0, "NVIDIA A100 80GB PCIe", Rates(1935, 312, 32)),
    ),
    _pool(
        "BLACKWELL_96",
        3.69,
        Card("RTX PRO 6000", 94.97, 12.0, f"{_BLACKWELL_6000} Server Edition", Rates(1597, 468, 64)),
        Card("RTX PRO 6000 Workstation", 94.97, 12.0, f"{_BLACKWELL_6000} Workstation Edition", Rates(1792, 504, 64)),
        Card("RTX PRO 6000 Max-Q", 94.97, 12.0, f"{_BLACKWELL_6000} Max-Q Workstation Edition", Rates(1792, 439, 64)),
    ),
    _pool(
        "ADA_80_PRO",
        5.89,
        Card("H100", 79.11, 9.0, "NVIDIA H100 80GB HBM3", Rates(3350, 989, 450)),
        Card("H100 PCIe", 79.11, 9.0, "NVIDIA H100 PCIe", Rates(2000, 756, 64)),
        Card("H100 NVL", 93.02, 9.0, "NVIDIA H100 NVL", Rates(3900, 835, 64)),
    ),
    _pool("HOPPER_141", 6.99, Card("H200", 139.8, 9.0, "NVIDIA H200", Rates(4800, 989, 450))),
    _pool("BLACKWELL_180", 10.79, Card("B200", 178.34, 10.0, "NVIDIA B200", Rates(7700, 2250, 900))),
    _pool("BLACKWELL_288", 11.99, Card("B300", 267.7, 10.3, "NVIDIA B300 SXM6 AC", Rates(7700, 2250, 900))),
)
# Pods have these cards, and no serverless pool does.
UNNAMED_POOLS = (
    Pool("", None, (Card("H200 NVL", 139.8, 9.0, "NVIDIA H200 NVL", Rates(4800, 835, 64)),)),
    Pool("", None, (Card("A100 40GB", 39.39, 8.0, "NVIDIA A100-SXM4-40GB", Rates(1555, 312, 300)),)),
)
CARDS = tuple(card for pool in (*POOLS, *UNNAMED_POOLS) for card in pool.cards)
_FILLER = re.compile(r"nvidia|geforce|rtx|generation|blackwell(?![ _-]*\d)|server|edition|80 ?gb|sxm\d?|hbm3|[\W_]")


def pools_in_catalogue(gpus: list[dict[str, Any]]) -> tuple[Pool, ...]:
    """Reads RunPod's list of GPU types. A card that is not known here is excluded, as nothing was planned for it."""
    known = {card.runpod_id: card for card in CARDS}
    on_offer = [gpu for gpu in gpus if gpu.get("pool") and gpu["price"].get("serverless")]
    prices = {gpu["pool"]: gpu["price"]["serverless"] for gpu in on_offer}
    out_of_stock = {gpu["id"] for gpu in on_offer if gpu.get("availability") == "NONE"}
    pools = []
    for pool_id in sorted(prices, key=lambda each: prices[each]):
        ids = [gpu["id"] for gpu in on_offer if gpu["pool"] == pool_id]
        cards = tuple(known[each] for each in ids if each in known)
        if cards:
            unknown = tuple(Card(each, 0, 0, each) for each in ids if each not in known)
            sold_out = tuple(card for card in cards if card.runpod_id in out_of_stock)
            pools.append(Pool(pool_id, prices[pool_id] / 3600, cards, unknown, sold_out))
    return tuple(pools)


def find_pool(name: str, pools: Sequence[Pool] = POOLS) -> Pool:
    """Finds a pool by its id, or by a card's name, which narrows it to that card. Raises ValueError."""
    by_card = {card: pool.only([card]) for pool in (*POOLS, *UNNAMED_POOLS, *pools) for card in pool.cards}
    known = {pool.id: pool for pool in pools} | {card.name: pool for card, pool in by_card.items()}
    by_runpod_id = {card.runpod_id: pool for card, pool in by_card.items()}
    if name in by_runpod_id:
        return by_runpod_id[name]
    for key in (_bare(name), _bare(name).replace("pcie", "")):
        for known_name, pool in (known | by_runpod_id).items():
            if _bare(known_name) == key:
                return pool
    raise ValueError(f"one of {', '.join(known)}{did_you_mean(name.upper(), known)}")


def find_hardware(name: str, count: int) -> Hardware:
    return find_pool(name).hardware(count)


def _bare(name: str) -> str:
    return _FILLER.sub("", name.lower())
