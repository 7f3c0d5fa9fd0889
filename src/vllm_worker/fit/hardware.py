"""The machine that a plan is for, and RunPod's GPU pools."""

import re
from dataclasses import dataclass
from typing import Literal

from vllm_worker.config.values import did_you_mean
from vllm_worker.units import GIB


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


@dataclass(frozen=True)
class Card:
    name: str
    usable_gib: float  # what CUDA reports, which is less than the number on the box
    capability: float


@dataclass(frozen=True)
class Pool:
    id: str
    usd_per_second: float | None
    cards: tuple[Card, ...]

    def hardware(self, count: int = 1) -> Hardware:
        """A worker can land on any card of its pool, so the plan is for the worst of them."""
        worst = Card(self.id, min(card.usable_gib for card in self.cards), min(card.capability for card in self.cards))
        return empty_cards(worst, count)

    def usd_per_hour(self, count: int) -> float | None:
        return self.usd_per_second and round(self.usd_per_second * 3600 * count, 2)


def empty_cards(card: Card, count: int) -> Hardware:
    size_bytes = int(card.usable_gib * GIB)
    return Hardware(card.name, size_bytes, size_bytes, count, card.capability)


PRICES_AS_OF = "August 2026"
GPU_COUNTS = (1, 2, 4, 8)
# Prices are from RunPod's docs; sizes are from public start-up logs, the smallest seen. Cheapest first.
POOLS = (
    Pool("AMPERE_16", 0.00016, (Card("RTX A4000", 15.59, 8.6), Card("RTX 4000 Ada", 19.5, 8.9))),
    Pool("AMPERE_24", 0.00019, (Card("L4", 22.03, 8.9), Card("RTX A5000", 23.55, 8.6), Card("RTX 3090", 23.58, 8.6))),
    Pool("ADA_24", 0.00031, (Card("RTX 4090", 23.52, 8.9),)),
    Pool("AMPERE_48", 0.00034, (Card("A40", 44.35, 8.6), Card("RTX A6000", 47.4, 8.6))),
    Pool("ADA_48_PRO", 0.00053, (Card("L40S", 44.39, 8.9), Card("L40", 44.35, 8.9), Card("RTX 6000 Ada", 47.48, 8.9))),
    Pool("AMPERE_80", 0.00076, (Card("A100", 79.25, 8.0),)),
    Pool("BLACKWELL_96", 0.00111, (Card("RTX PRO 6000", 94.97, 12.0),)),
    Pool("ADA_80_PRO", 0.00116, (Card("H100", 79.11, 9.0), Card("H100 NVL", 93.02, 9.0))),
    Pool("HOPPER_141", 0.00155, (Card("H200", 139.8, 9.0),)),
    Pool("BLACKWELL_180", 0.0024, (Card("B200", 178.34, 10.0),)),
    Pool("ADA_32_PRO", None, (Card("RTX 5090", 31.34, 12.0),)),
)
_FILLER = re.compile(
    r"nvidia|geforce|rtx|generation|blackwell(?![ _-]*\d)|server|edition|80 ?gb|pcie|sxm\d?|hbm3|[\W_]"
)


def find_hardware(name: str, count: int) -> Hardware:
    """A pool's id or a card's name, however it is spelled. Raises ValueError."""
    known = {pool.id: pool.hardware(count) for pool in POOLS}
    known |= {card.name: empty_cards(card, count) for pool in POOLS for card in pool.cards}
    for known_name, hardware in known.items():
        if _FILLER.sub("", known_name.lower()) == _FILLER.sub("", name.lower()):
            return hardware
    raise ValueError(f"one of {', '.join(known)}{did_you_mean(name.upper(), known)}")
