"""Prometheus metrics: the worker's, and vLLM's own."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_worker.config.features import FEATURES
from vllm_worker.config.flags import as_text
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import CODES, Fault
from vllm_worker.fit.case import SIZE_OPTIONS
from vllm_worker.jobs.tenants import public_metrics
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision.supervisor import State
from vllm_worker.units import GIB

_OPTIONS_FOR_SPEED = (*SIZE_OPTIONS, "quantization", "dtype", "kv_cache_dtype", "cpu_offload_gb")


class Metrics(Collector):
    def __init__(self, worker: Worker, in_flight: Callable[[], int]) -> None:
        self._worker = worker
        self._in_flight = in_flight
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    async def with_vllms(self) -> str:
        """While the engine is down, the worker's own must still be there."""
        supervisor = self._worker.supervisor
        engine = supervisor.engine
        if engine is None or supervisor.state is not State.READY:
            return self.text().decode()
        theirs = public_metrics(await engine.client.metrics(), engine.deployment)
        return self.text().decode() + theirs

    def collect(self) -> Iterator[Metric]:
        supervisor = self._worker.supervisor
        outcomes = self._worker.runner.outcomes
        yield GaugeMetricFamily("vllm_worker_ready", "1 while the engine serves", supervisor.state is State.READY)
        yield GaugeMetricFamily("vllm_worker_requests_in_flight", "Requests running or waiting", self._in_flight())
        yield CounterMetricFamily("vllm_worker_requests", "Requests that have ended", outcomes.total())
        failures = CounterMetricFamily("vllm_worker_failures", "Failed requests", labels=["code"])
        restarts = CounterMetricFamily("vllm_worker_engine_restarts", "Engine restarts, by cause", labels=["code"])
        for code, kind in CODES.items():  # zeros too, so that a rate shows the first one
            failures.add_metric([str(code)], outcomes[code])
            if kind.fault is Fault.ENGINE:
                restarts.add_metric([str(code)], supervisor.restarts[code])
        yield failures
        yield restarts
        features = GaugeMetricFamily("vllm_worker_feature", "1 for a feature that is on", labels=["name"])
        for name in FEATURES:
            features.add_metric([name], supervisor.engine is not None and name in supervisor.engine.facts.features)
        yield features
        if supervisor.engine:
            yield from _of_the_start(supervisor.engine)


def _deployment_of(engine: Engine) -> dict[str, str]:
    """`smoke --full` plans the same model on the same cards from these."""
    settings = {name: as_text(engine.options[name]) for name in _OPTIONS_FOR_SPEED if name in engine.options}
    return {"model_name": engine.deployment.model.name, "gpu": engine.gpu} | settings


def _of_the_start(engine: Engine) -> Iterator[Metric]:
    changes = GaugeMetricFamily("vllm_worker_changed_setting", "Set after a failure", labels=["variable", "value"])
    for name, value in engine.report.changes.items():
        changes.add_metric([name.upper(), as_text(value)], 1)
    yield changes
    yield InfoMetricFamily("vllm_worker_deployment", "What decides its speed", _deployment_of(engine))
    lost_tokens = engine.report.lost_context_tokens
    yield GaugeMetricFamily("vllm_worker_context_tokens", "The longest request", engine.facts.max_model_len)
    yield GaugeMetricFamily("vllm_worker_lost_context_tokens", "Less than planned, after a failure", lost_tokens)
    yield GaugeMetricFamily("vllm_worker_idle_gpus", "GPUs that the engine does not use", engine.report.idle_gpus)
    phases = GaugeMetricFamily("vllm_worker_start_seconds", "The latest start, by phase", labels=["phase"])
    for phase, seconds in engine.report.phase_s.items():
        phases.add_metric([phase], seconds)
    yield phases
    memory = GaugeMetricFamily("vllm_worker_memory_bytes", "On each GPU", labels=["part", "source"])
    for source, sizes_gib in (("planned", engine.report.planned_gib), ("measured", engine.process.output.measured)):
        for key, size_gib in sizes_gib.items():
            memory.add_metric([key.removesuffix("_gib"), source], round(size_gib * GIB))
    yield memory
