"""What happens in one run: the jobs and the faults, as plain data that a seed draws."""

import random
from dataclasses import dataclass, field

POISONS = ("bug", "illegal access", "oom", "hang")
# Those that an engine meets at every start, unless the right thing is changed.
LASTING_START_FAULTS = (
    *("feature raises", "feature segfaults", "two cards fail", "compile choice fails", "needs a cure", "needs memory"),
    *("always hangs", "warm-up fails", "bad setting", "no gpu", "slow"),
)
DEATHS = ("killed", "bug", "illegal access", "oom", "ecc", "stuck", "stopped", "feature raises")
SOCKET_ENDS = ("at once", "reset", "late", "never")
WORKER_BUGS = ("heartbeat", "dispatcher", "supervisor", "autopsy", "giving up")


@dataclass(frozen=True)
class Request:
    """What the scripted engine does with a job. All of it travels in the prompt."""

    name: str
    kind: str = "good"  # or one of POISONS, "large" (it needs a smaller batch), or "malformed"
    tokens: int = 3
    token_s: float = 0.02
    stream: bool = False
    can_resume: bool = True
    adapter: str | None = None

    def as_input(self):
        if self.kind == "malformed":
            return {"nothing": 1}
        body = {"prompt": f"{self.kind}|{self.tokens}|{self.token_s}|{self.name}", "stream": self.stream}
        if self.adapter:
            body["model"] = self.adapter
        if not self.can_resume:
            body["prompt_logprobs"] = 1
        return {"route": "/v1/completions", "body": body} if self.stream else body


@dataclass(frozen=True)
class Event:
    at_s: float
    what: str  # "submit", "cancel", "deliver again", or what befalls the host: see Host.suffer
    detail: object = None
    host: int = 0


@dataclass(frozen=True)
class HostFaults:
    start: tuple[str, ...] = ()
    socket_end: str = "at once"
    clean_up_raises: bool = False


@dataclass(frozen=True)
class Scenario:
    events: list[Event]
    hosts: tuple[HostFaults, ...] = (HostFaults(),)  # any that exits is replaced by a healthy one
    settings: dict = field(default_factory=dict)
    upload_fault_rate: float = 0
    seed: int = 0
    reply_s: tuple[float, ...] = (0.015,)  # how long a poll's reply may be on its way


def draw(seed):
    """Each run has only some kinds of fault. With all of them at once, no worker would live to meet the rare ones."""
    chance = random.Random(seed)
    span_s = chance.choice((1, 5, 30, 100))
    events = _jobs(chance, span_s)
    for job in range(len(events)):
        for what, rate in (("cancel", 0.05), ("deliver again", 0.03)):
            if chance.random() < rate:
                events.append(Event(events[job].at_s + chance.expovariate(1), what, job))
    events += _faults(chance, span_s)
    events += _troubles_of_the_platform(chance, events)

    settings = {
        "max_concurrency": chance.choice((1, 2, 4, 4, 16)),
        "max_job_replays": chance.choice((0, 1, 2, 2, 2, 2)),
        "max_engine_restarts": chance.choice((0, 1, 5, 5, 5, 5)),
        "shutdown_grace_period": chance.choice((0, 20)),
    }
    hosts = (_host(chance), _host(chance))
    reply_s = chance.choice(((0.015,), (0.015,), (0.015, 1)))
    return Scenario(events, hosts, settings, chance.choice((0, 0, 0.05, 0.3)), seed, reply_s)


def _jobs(chance, span_s):
    """They are in the order of their times, which gives them their numbers."""
    kinds = ["good"] * 10
    kinds += chance.sample((*POISONS, "large", "malformed"), chance.choice((0, 0, 1, 1, 2)))
    has_adapters = chance.random() < 0.15
    requests = []
    for number in range(chance.randint(1, 12)):
        if requests and chance.random() < 0.1:  # a client's retry
            requests.append(chance.choice(requests))
            continue
        request = Request(
            name=str(number),
            kind=chance.choice(kinds),
            tokens=chance.choice((1, 3, 6)),
            token_s=chance.choice((0.02, 0.02, 0.5, 5)),
            stream=chance.random() < 0.5,
            can_resume=chance.random() < 0.9,
            adapter=chance.choice((None, "a", "b")) if has_adapters else None,
        )
        requests.append(request)
    times_s = sorted(chance.uniform(0, span_s) for _ in requests)
    return [Event(at_s, "submit", request) for at_s, request in zip(times_s, requests, strict=True)]


def _faults(chance, span_s):
    deaths = [("death", each) for each in chance.sample(DEATHS, 2)]
    others = [("sigterm", None), ("sick", None), ("no file descriptors", 2), ("worker bug", chance.choice(WORKER_BUGS))]
    kinds = deaths * 3 + chance.sample(others, 2)
    events = []
    for _ in range(chance.choice((0, 1, 1, 2, 3, 6))):
        at_s = chance.uniform(0, span_s + chance.choice((2, 5, 20)))
        events.append(Event(at_s, *chance.choice(kinds), host=chance.randrange(2)))
    return events


def _troubles_of_the_platform(chance, others):
    """Each comes about when something else does, as that is when it matters."""
    events = []
    for _ in range(chance.choice((0, 0, 1, 2, 4))):
        other = chance.choice(others)
        at_s = max(0, other.at_s + chance.choice((-10, -2, -0.5, -0.01, 0.01, 0.1, 1)))
        pause = ("pause", (chance.choices((0.3, 2, 10, 95, 400, 10_000), (4, 4, 4, 4, 4, 1))[0], chance.random() < 0.5))
        trouble = chance.choice((pause, pause, pause, ("silent poll", None), ("odd reply", None), ("disk full", 4)))
        events.append(Event(at_s, *trouble, host=chance.choice((other.host, 0, 1))))
    return events


def _host(chance):
    start_faults = chance.sample(LASTING_START_FAULTS, chance.choices((0, 1, 2), (80, 17, 3))[0])
    return HostFaults(tuple(start_faults), chance.choice(SOCKET_ENDS), clean_up_raises=chance.random() < 0.15)
