"""The part of compat.py that has to import the worker: released classes whose fields have changed since."""

from dataclasses import fields
from typing import Any

from vllm_worker.engine import engine
from vllm_worker.model.parts import Metadata
from vllm_worker.startup.precautions import Precautions
from vllm_worker.supervision import gate
from vllm_worker.supervision.blame import Death


class Ticket(gate.Ticket):
    """The search no longer keeps its state in the tickets, so some of these are only stored."""

    deaths: list[Death]
    alone = False

    def __init__(
        self,
        deaths: Any = None,
        alone: bool = False,
        cause: Any = None,
        suspicion: Any = None,
        request: Any = None,
        number: int | None = None,
        ran_s: float = 0,
        waited_s: float = 0,
        held_s: float = 0,
        turn_s: float = 3,
    ) -> None:
        super().__init__(request=request, cause=cause, deaths=deaths or [])
        if number is not None:
            self.number = number
        self.alone = alone
        self.standing = self.suspicion = suspicion
        self.ran_s = ran_s
        self.waited_s = waited_s
        self.held_s = held_s
        self.turn_s = turn_s


class Gate(gate.Gate):
    """A ticket that asks to be `alone` gets a head start when the gate opens."""

    def open(self, head_start: Any = ()) -> None:
        alone = [ticket for ticket in self.waiting if getattr(ticket, "alone", False)]
        super().open(head_start or alone[:1])


class Caution(Precautions):
    def __init__(
        self,
        rung: int = 0,
        keep_kv_cache: bool = False,
        spare_ram: bool = False,
        spawn: bool = False,
        is_second_try: bool = False,
        withdrawn: frozenset[str] = frozenset(),
        cures: tuple[dict[str, str], ...] = (),
        dropped_features: frozenset[str] = frozenset(),
    ) -> None:
        if spawn:
            dropped_features |= {"fork"}
        super().__init__(rung, keep_kv_cache, spare_ram, is_second_try, withdrawn, cures, dropped_features)

    def __eq__(self, other: object) -> bool:
        return all(getattr(self, field.name) == getattr(other, field.name, None) for field in fields(self))

    __hash__ = Precautions.__hash__


class Engine(engine.Engine):
    def __init__(
        self,
        process: Any,
        deployment: Any,
        schema: Any,
        passed_trial: bool = False,
        parses_reasoning: bool = False,
        takes_tools: bool = True,
        gpu: str = "",
        adapter_store: Any = None,
        adapter_slots: int = 1,
        changes: Any = None,
        phase_s: Any = None,
        planned_gib: Any = None,
        layout: Any = None,
    ) -> None:
        options: dict[str, Any] = {"max_cpu_loras": adapter_slots}
        if adapter_store:
            options |= adapter_store.options
        if parses_reasoning:
            options.setdefault("reasoning_parser", "auto")
        metadata = Metadata(adapter_store and adapter_store.checkpoint, layout=layout)
        report = engine.StartReport(changes or {}, phase_s or {}, planned_gib or {})
        super().__init__(process, deployment, schema, metadata, options, passed_trial, takes_tools, gpu, report)
