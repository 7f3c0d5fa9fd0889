"""The further checks of `vllm-worker smoke --full`: what only a real endpoint can show."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_worker.cost.expected_speed import expected_speed
from vllm_worker.cost.speed import Load
from vllm_worker.endpoint.client import UNFINISHED, CheckError, EndpointClient, choices_in, events_of, expect
from vllm_worker.endpoint.settings import Json
from vllm_worker.jobs import routes
from vllm_worker.units import gib

STREAMS = 30
_TOKENS = 512
_MAX_TOKENS_TO_CANCEL = 8000  # which is what a cancel that does not work costs
_LOOKS_FOR_AN_IDLE_ENGINE = 20
_COUNTING = {"prompt": "1, 2, 3,", "ignore_eos": True, "stream": True}
_STORY = {"prompt": "A short history of the bicycle:", "seed": 0, "ignore_eos": True, "stream": True}
_STORY_TOKENS = 8
_ONE_PIECE_S = 0.02  # events that follow the first so soon came with it
_COMPLETIONS = f"/openai{routes.COMPLETIONS}"

Samples = dict[str, list[Sample]]


@dataclass
class FullChecks:
    client: EndpointClient
    has_queue: bool
    context: int
    remark: Callable[[str], None]

    def long_streams(self) -> None:
        tokens = self._tokens_that_fit(_TOKENS)

        def flaw_of_one(_: int) -> str | None:
            try:
                response = self.client.send(_COMPLETIONS, _COUNTING | {"max_tokens": tokens, "return_token_ids": True})
            except httpx2.HTTPError as error:
                return f"broke off with {type(error).__name__}"
            if not response.is_success:
                return f"got HTTP {response.status_code}"
            return flaw_of(list(events_of(response)), tokens)

        with ThreadPoolExecutor(STREAMS) as threads:
            flaws = list(filter(None, threads.map(flaw_of_one, range(STREAMS))))
        if flaws:
            raise CheckError(f"{len(flaws)} of {STREAMS} streams are not whole; the first {flaws[0]}")

    def speed(self) -> None:
        """One user alone. The text is prose, as counting would flatter speculation."""
        load = Load(input_tokens=_STORY_TOKENS, output_tokens=self._tokens_that_fit(_TOKENS))
        body = _STORY | {"max_tokens": load.output_tokens, "return_token_ids": True}
        arrivals = []
        with self.client.stream(_COMPLETIONS, body) as response:
            expect(response.is_success, f"HTTP {response.status_code}")
            for event in events_of(response):
                arrivals.append((time.monotonic(), _count_tokens([event])))

        reported = self._metrics()["vllm_worker_deployment_info"]
        estimate = expected_speed(reported[0].labels if reported else {}, load)
        rate = tokens_per_s(arrivals)
        measured = f"{rate:.0f} tokens a second" if rate else "not measured, as the whole stream came at once"
        self.remark(f"One user: {measured}; {estimate}")

    def cancel(self) -> None:
        """Several choices make the job last, even on a fast engine."""
        body = _COUNTING | {"max_tokens": self._tokens_that_fit(_MAX_TOKENS_TO_CANCEL), "n": 4}
        if self.has_queue:
            self._cancel_a_job(body)
        else:
            with self.client.stream(routes.COMPLETIONS, body) as response:
                next(response.iter_bytes())
        for _ in range(_LOOKS_FOR_AN_IDLE_ENGINE):
            if not any(sample.value for sample in self._metrics()["vllm:num_requests_running"]):
                return
            time.sleep(0.5)
        raise CheckError("the engine is still generating; if others are using the endpoint, that may be theirs")

    def _cancel_a_job(self, body: dict[str, Any]) -> None:
        with self.client.job(body) as job_id:
            batch = {"status": "IN_QUEUE", "stream": []}
            while not batch["stream"] and batch["status"] in UNFINISHED:
                time.sleep(0.05)
                batch = self.client.ask(f"/stream/{job_id}")
            status = self.client.ask(f"/cancel/{job_id}", {"id": job_id})["status"]
        expect(status == "CANCELLED", f"the job ended {status}")

    def report(self) -> None:
        for line in report_lines(self._metrics()):
            self.remark(line)

    def _tokens_that_fit(self, wanted: int) -> int:
        return min(wanted, self.context - 32)

    def _metrics(self) -> Samples:
        if self.has_queue:
            text = self.client.run_job({"route": routes.METRICS})["output"][0]
        else:
            text = self.client.send(routes.METRICS).text
        return defaultdict(list, {family.name: family.samples for family in text_string_to_metric_families(text)})


def _count_tokens(events: list[Json | None]) -> int:
    return sum(len(choice.get("token_ids") or ()) for choice in choices_in(events))


def tokens_per_s(arrivals: list[tuple[float, int]]) -> float | None:
    """Takes the time and the tokens of each event of a stream. The wait for the first piece does not count."""
    first_s = next((at_s for at_s, tokens in arrivals if tokens), 0)
    later = [(at_s, tokens) for at_s, tokens in arrivals if tokens and at_s > first_s + _ONE_PIECE_S]
    if not later:
        return None
    last_s = later[-1][0]
    return sum(tokens for _, tokens in later) / (last_s - first_s)


def flaw_of(events: list[Json | None], tokens: int) -> str | None:
    """It counts the tokens that came, as the stream's own usage would not show a hole."""
    came = _count_tokens(events)
    if came != tokens:
        return f"has {came} of {tokens} tokens"
    return None if events[-1] is None else "does not end with [DONE]"


def report_lines(samples: Samples) -> list[str]:
    phases = [f"{each.labels['phase']} {each.value:.1f} s" for each in samples["vllm_worker_start_seconds"]]
    features = [each.labels["name"] for each in samples["vllm_worker_feature"] if each.value]
    changes = ["{variable}={value}".format_map(each.labels) for each in samples["vllm_worker_changed_setting"]]
    lines = [
        f"Start: {', '.join(phases)}",
        f"Features: {', '.join(features) or 'none, so this is plain vLLM'}",
        f"Set after failures: {' '.join(changes) or 'nothing'}",
    ]
    for part, label in (("weights", "Weights"), ("kv", "KV cache")):
        sizes = [each for each in samples["vllm_worker_memory_bytes"] if each.labels["part"] == part]
        figures = ", ".join(f"{gib(each.value):.2f} GiB {each.labels['source']}" for each in sizes)
        lines.append(f"{label} on each GPU: {figures}")
    return lines
