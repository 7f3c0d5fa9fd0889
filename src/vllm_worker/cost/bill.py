"""What a month of traffic costs, and how often it waits for a start. docs/guides/cold-starts.md has the assumptions."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from vllm_worker.fit.case import Case
from vllm_worker.startup.kernel_orders import image_has_linear_attention

Source = Literal["hub", "cached", "volume"]

VOLUME_USD_PER_GB = 0.07  # a month
ACTIVE_PRICE_SHARE = 0.6  # RunPod says up to 40% less, and an H100's is that
FLASHBOOT_HITS = (0.26, 0.85)  # the least and the most that have been seen
START_RANGE_FACTOR = 1.5
DAY_S = 86_400
MONTH_H = 730
IDLE_TIMEOUTS_S = (5, 10, 30, 60, 120, 300, 600, 1800, 3600)
RARELY = 0.01  # as a share of the requests
_WAIT_THAT_DOUBLES_A_BILL_S = 60
_NEARLY_THE_BEST = 1.01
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
_DRIVERS_COMPILING_S = 88  # Qwen3-8B's engine took 140 s on sm_120, and 52 s on a 4090


@dataclass(frozen=True)
class Traffic:
    requests_per_day: int
    hours_per_day: float = 24  # in which they come

    @property
    def requests_per_s(self) -> float:
        return self.requests_per_day / (3600 * self.hours_per_day)


@dataclass(frozen=True)
class Scaling:
    """How an endpoint's workers come and go. What is None is left to the recommendation."""

    idle_timeout_s: int | None = None
    active_workers: int | None = None
    source: Source = "hub"  # of the weights
    has_flashboot: bool = True

    @property
    def flashboot_hits(self) -> tuple[float, float, float]:
        """The fewest, the usual and the most."""
        fewest, most = FLASHBOOT_HITS if self.has_flashboot else (0, 0)
        return fewest, (fewest + most) / 2, most


@dataclass(frozen=True)
class Deployed:
    """What the bill must know of the workers that the traffic keeps busy."""

    workers: int
    usd_per_hour: float  # of one
    request_s: float
    model_gb: float
    compiles: bool
    warm_up_s: float = _WARM_UP_S
    has_slow_cards: bool = False

    def start_s(self, source: Source) -> float:
        usual_s = start_s(self.model_gb, source, compiles=self.compiles, warm_up_s=self.warm_up_s)
        driver_compiles = self.has_slow_cards and source != "volume"
        return usual_s + (_DRIVERS_COMPILING_S if driver_compiles else 0)


@dataclass(frozen=True)
class Month:
    usd: float
    usd_range: tuple[float, float]
    start_s: float
    share_waiting_for_a_start: float  # a full one, not a resume by FlashBoot

    @property
    def weighed_usd(self) -> float:
        """Counts the callers' time too, so that nobody waits for minutes to save a few percent."""
        wait_s = self.share_waiting_for_a_start * self.start_s
        return self.usd * (1 + wait_s / _WAIT_THAT_DOUBLES_A_BILL_S)


def warm_up_s(case: Case) -> float:
    """Returns the time from the loaded weights to the first job, but for compiling."""
    checkpoint = case.metadata.checkpoint
    shape = checkpoint.shape
    seconds = _WARM_UP_S
    if shape and shape.experts:
        seconds += _TUNING_EXPERTS_S
    if shape and any(layers.kind == "state" for layers in shape.caches):
        is_prebuilt = image_has_linear_attention(checkpoint, case.hardware.architecture)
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


def active_month_usd(usd_per_hour: float) -> float:
    """Takes the price of a worker that is not active."""
    return ACTIVE_PRICE_SHARE * usd_per_hour * MONTH_H


def volume_gb(model_gb: float) -> int:
    return math.ceil(model_gb) + _VOLUME_BESIDE_THE_MODEL_GB


def month(traffic: Traffic, scaling: Scaling, deployed: Deployed) -> Month:
    requests_per_s = traffic.requests_per_s / deployed.workers
    idle_s = scaling.idle_timeout_s or IDLE_TIMEOUTS_S[0]
    kept_up_s = deployed.request_s + idle_s
    active_workers = scaling.active_workers or 0
    sleeping_workers = max(0, deployed.workers - active_workers)
    storage_usd = VOLUME_USD_PER_GB * volume_gb(deployed.model_gb) if scaling.source == "volume" else 0
    usual_start_s = deployed.start_s(scaling.source)
    fewest_hits, usual_hits, most_hits = scaling.flashboot_hits
    busy_s = 3600 * traffic.hours_per_day
    has_nights = busy_s < DAY_S  # after each, a worker starts, however heavy the traffic

    def usd(full_start_s: float, hits: float, active_price_share: float = ACTIVE_PRICE_SHARE) -> float:
        billed_share, _ = shares(requests_per_s, kept_up_s, full_start_s, hits)
        billed_s = billed_share * busy_s + (full_start_s + idle_s if has_nights else 0)
        billed_workers = active_price_share * active_workers + sleeping_workers * min(1, billed_s / DAY_S)
        return storage_usd + billed_workers * deployed.usd_per_hour * MONTH_H

    _, waiting_share = shares(requests_per_s, kept_up_s, usual_start_s, usual_hits)
    if has_nights:
        waiting_share = min(1, waiting_share + usual_start_s / busy_s)
    least_usd = usd(usual_start_s / START_RANGE_FACTOR, most_hits)
    most_usd = usd(usual_start_s * START_RANGE_FACTOR, fewest_hits, active_price_share=1)
    return Month(
        usd=usd(usual_start_s, usual_hits),
        usd_range=(least_usd, most_usd),
        start_s=usual_start_s,
        share_waiting_for_a_start=0 if active_workers else waiting_share,
    )


def scaling_for(traffic: Traffic, asked: Scaling, deployed: Deployed, max_wait_s: float = 0) -> Scaling:
    """Takes the shortest idle time that weighs about least. If a start outlasts `max_wait_s`, it must be rare."""
    idle_times_s = (asked.idle_timeout_s,) if asked.idle_timeout_s else IDLE_TIMEOUTS_S
    active_workers = asked.active_workers or 0
    scalings = [replace(asked, idle_timeout_s=seconds, active_workers=active_workers) for seconds in idle_times_s]
    months = {scaling: month(traffic, scaling, deployed) for scaling in scalings}
    if 0 < max_wait_s < deployed.start_s(asked.source):
        prompt = [scaling for scaling in scalings if months[scaling].share_waiting_for_a_start <= RARELY]
        if not prompt and asked.active_workers is None:
            return replace(scalings[0], active_workers=1)
        scalings = prompt or scalings
    least_usd = min(months[scaling].weighed_usd for scaling in scalings)
    return next(scaling for scaling in scalings if months[scaling].weighed_usd <= _NEARLY_THE_BEST * least_usd)


def scaling_for_any_traffic(asked: Scaling, full_start_s: float) -> Scaling:
    """A worker idles for about as long as waking it takes, which at most doubles the least possible bill."""
    _, usual_hits, _ = asked.flashboot_hits
    waking_s = (1 - usual_hits) * full_start_s
    nearest_s = min(IDLE_TIMEOUTS_S, key=lambda seconds: abs(math.log(seconds / waking_s)))
    return replace(asked, idle_timeout_s=asked.idle_timeout_s or nearest_s, active_workers=asked.active_workers or 0)
