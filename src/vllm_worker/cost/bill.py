"""What a month of traffic costs, and how often it waits for a start. docs/guides/cold-starts.md has the assumptions."""

import math
from dataclasses import dataclass
from typing import Literal

from vllm_worker.plan.setup import Setup
from vllm_worker.startup.kernel_orders import image_has_linear_attention

Source = Literal["hub", "cached", "volume"]

VOLUME_USD_PER_GB = 0.07  # a month
FLASHBOOT_HITS = (0.26, 0.85)  # the least and the most that have been seen
START_RANGE_FACTOR = 1.5
DAY_S = 86_400
MONTH_H = 730
_RESUME_S = 1
_VOLUME_BESIDE_THE_MODEL_GB = 5

# The parts of a start, as others have timed them on RunPod.
_CONTAINER_S = 8
_IMPORTS_S = 26
_TRANSFER_GB_S = {"hub": 0.75, "volume": 0.6, "cached": math.inf}
_LOADING_GB_S = 2
_WARM_UP_S = 10
_TUNING_EXPERTS_S = 20
_LINEAR_ATTENTION_S = 180  # its kernels are built and tuned
_TUNING_LINEAR_ATTENTION_S = 30  # where the image has them built
_COMPILING_S = 45
_LOADING_COMPILED_S = 13


@dataclass(frozen=True)
class Usage:
    """The traffic, and how the endpoint scales with it."""

    requests_per_day: int
    idle_timeout_s: int = 5
    active_workers: int = 0
    source: Source = "hub"  # of the weights
    has_flashboot: bool = True


@dataclass(frozen=True)
class Deployed:
    """What the bill must know of the workers that the traffic keeps busy."""

    workers: int
    usd_per_hour: float  # of one
    request_s: float
    model_gb: float
    compiles: bool
    warm_up_s: float = _WARM_UP_S


@dataclass(frozen=True)
class Month:
    usd: float
    usd_range: tuple[float, float]
    start_s: float
    share_waiting_for_a_start: float  # a full one, not a resume by FlashBoot


def warm_up_s(setup: Setup) -> float:
    """Returns the time from the loaded weights to the first job, but for compiling."""
    checkpoint = setup.metadata.checkpoint
    shape = checkpoint.shape
    seconds = _WARM_UP_S
    if shape and shape.experts:
        seconds += _TUNING_EXPERTS_S
    if shape and any(layers.kind == "state" for layers in shape.caches):
        is_prebuilt = image_has_linear_attention(checkpoint, setup.hardware.architecture)
        seconds += _TUNING_LINEAR_ATTENTION_S if is_prebuilt else _LINEAR_ATTENTION_S
    return seconds


def start_s(model_gb: float, source: Source, *, compiles: bool, warm_up_s: float = _WARM_UP_S) -> float:
    """The weights arrive during the imports. Only a volume keeps what an earlier worker has compiled."""
    arrival_s = max(_IMPORTS_S, model_gb / _TRANSFER_GB_S[source])
    compiling_s = _LOADING_COMPILED_S if source == "volume" else _COMPILING_S
    return _CONTAINER_S + arrival_s + model_gb / _LOADING_GB_S + warm_up_s + (compiling_s if compiles else 0)


def shares(requests_per_s: float, kept_up_s: float, full_start_s: float, hits: float) -> tuple[float, float]:
    """Returns the share of the time that a worker is billed, and the share of requests that wait for a full start.

    Requests come at random, and each keeps the worker up for `kept_up_s`. The worker goes through cycles: it is off
    until a request comes, wakes, and stays up until a gap is that long. Each time below is its mean in one cycle.
    """
    off_s = 1 / requests_per_s
    waking_s = hits * _RESUME_S + (1 - hits) * full_start_s
    up_s = off_s * math.expm1(min(requests_per_s * kept_up_s, 100))
    cycle_s = off_s + waking_s + up_s
    waiting_requests = (1 - hits) * (1 + requests_per_s * full_start_s)
    return (waking_s + up_s) / cycle_s, waiting_requests / (requests_per_s * cycle_s)


def volume_gb(model_gb: float) -> int:
    return math.ceil(model_gb) + _VOLUME_BESIDE_THE_MODEL_GB


def month(usage: Usage, deployed: Deployed) -> Month:
    requests_per_s = usage.requests_per_day / DAY_S / deployed.workers
    kept_up_s = deployed.request_s + usage.idle_timeout_s
    sleeping_workers = max(0, deployed.workers - usage.active_workers)
    storage_usd = VOLUME_USD_PER_GB * volume_gb(deployed.model_gb) if usage.source == "volume" else 0
    usual_start_s = start_s(deployed.model_gb, usage.source, compiles=deployed.compiles, warm_up_s=deployed.warm_up_s)
    fewest_hits, most_hits = FLASHBOOT_HITS if usage.has_flashboot else (0, 0)
    usual_hits = (fewest_hits + most_hits) / 2

    def usd(full_start_s: float, hits: float) -> float:
        billed_share, _ = shares(requests_per_s, kept_up_s, full_start_s, hits)
        billed_workers = usage.active_workers + sleeping_workers * billed_share
        return storage_usd + billed_workers * deployed.usd_per_hour * MONTH_H

    _, waiting_share = shares(requests_per_s, kept_up_s, usual_start_s, usual_hits)
    least_usd = usd(usual_start_s / START_RANGE_FACTOR, most_hits)
    most_usd = usd(usual_start_s * START_RANGE_FACTOR, fewest_hits)
    return Month(
        usd=usd(usual_start_s, usual_hits),
        usd_range=(least_usd, most_usd),
        start_s=usual_start_s,
        share_waiting_for_a_start=0 if usage.active_workers else waiting_share,
    )
