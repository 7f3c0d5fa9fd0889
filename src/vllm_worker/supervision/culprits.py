"""Requests that are accused of killing the engine, and those that are proved to. Each is known by its digest."""

import asyncio
import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from vllm_worker import clock
from vllm_worker.failures import Failure
from vllm_worker.supervision import blame
from vllm_worker.supervision.gate import Ticket

REMEMBER_S = 600
_MAX_ACCUSED_IN_A_ROW = 3


@dataclass
class _Accusation:
    verdict: Failure  # retryable, until the engine has worked without the request
    deaths: int
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    until_s: float = float("inf")


class Culprits:
    def __init__(self) -> None:
        self._by_digest: dict[bytes, _Accusation] = {}
        self._first_digest_by_kind: dict[object, bytes] = {}
        self._accused_in_a_row = 0

    @property
    def has_unsettled(self) -> bool:
        return any(not accusation.is_settled.is_set() for accusation in self._by_digest.values())

    async def refuse(self, request: Any) -> None:
        """Raises Failure for a request that is accused or proved. One that is accused first waits for its verdict."""
        if not self._by_digest or request is None:
            return
        now_s = clock.now_s()
        self._by_digest = {digest: each for digest, each in self._by_digest.items() if each.until_s > now_s}
        accusation = self._by_digest.get(_digest(request))
        if accusation:
            await accusation.is_settled.wait()
            raise replace(accusation.verdict)

    def accuse(self, ticket: Ticket, failure: Failure) -> None:
        """Raises Failure if the host is the likelier cause. A sick one looks like one poison job after another."""
        digest = _digest(ticket.request)
        if blame.a_sick_host_can_cause(failure):
            first_digest = self._first_digest_by_kind.setdefault(blame.kind_of(failure), digest)
            if first_digest != digest:
                raise replace(failure, message=f"{failure.message} It is the second job to meet that on this host.")
        self._accused_in_a_row += 1
        if self._accused_in_a_row > _MAX_ACCUSED_IN_A_ROW:
            raise replace(failure, message=f"{failure.message} One job after another kills it on this host.")

        ticket.is_accused = True
        self._by_digest[digest] = _Accusation(failure, len(ticket.deaths))

    def note_served(self) -> None:
        self._accused_in_a_row = 0
        self.settle(engine_works=True)

    def settle(self, *, engine_works: bool) -> None:
        """Gives the accused their verdict. They are guilty if the engine works without them."""
        for accusation in self._by_digest.values():
            if accusation.is_settled.is_set():
                continue
            accusation.until_s = clock.now_s()
            if engine_works:
                accusation.verdict = blame.blamed(accusation.verdict, accusation.deaths)
                accusation.until_s += REMEMBER_S
            accusation.is_settled.set()


def _digest(request: Any) -> bytes:
    """A retry may have a new id, and is the same request."""
    fields = {name: value for name, value in request.items() if name != "request_id"}
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).digest()
