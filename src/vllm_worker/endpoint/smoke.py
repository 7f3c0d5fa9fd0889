"""A few real requests to a deployed endpoint. The first route that it serves shows its task."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2

from vllm_worker.endpoint.client import (
    GATEWAY_HICCUPS,
    UNFINISHED,
    CheckError,
    EndpointClient,
    choices_in,
    events_of,
    expect,
    is_from_the_worker,
)
from vllm_worker.endpoint.full_smoke import FullChecks
from vllm_worker.endpoint.samples import SAMPLES, TEXT, Sample, is_another_task
from vllm_worker.endpoint.settings import Json
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.jobs import routes
from vllm_worker.logs import redact

Say = Callable[[str], None]

_BETWEEN_LOOKS_S = 2
_TOKENS_FOR_A_SHORT_ANSWER = 1024  # a model may think first
_SHORT_QUESTION = "Who are you? Answer in one sentence."
_MOST_ADAPTERS = 8
_LEAST_TOKENS_FOR_AN_ADAPTER = 64
_TOKENS_FOR_A_CALL = 512  # a model may think first
_QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Gives the weather.", "parameters": _CITY},
}


@dataclass(frozen=True)
class Outcome:
    sample: Sample | None  # of the endpoint's task; None if a check has failed
    reason: str = ""
    is_the_workers_fault: bool = False  # rather than RunPod's, or the network's


def smoke(
    client: EndpointClient, timeout_s: float, say: Say, *, is_full: bool = False, needs_tools: bool = True
) -> Outcome:
    """Says a line for each check. Without `needs_tools`, an endpoint may refuse the tools that its model has."""
    checks = _Checks(client, say, needs_tools)
    for check in checks.in_order(is_full):
        began_s = time.monotonic()
        try:
            with client.within(timeout_s):
                check()
        except (CheckError, Failure, httpx2.HTTPError, TimeoutError, LookupError, TypeError, ValueError) as error:
            reason = redact(f"{check.__name__}: {_in_words(error, timeout_s)}")
            say(f"FAILED {reason}")
            return Outcome(None, reason, not isinstance(error, Failure | httpx2.HTTPError | TimeoutError))
        say(f"ok     {check.__name__} ({time.monotonic() - began_s:.1f} s)")
    return Outcome(checks.sample)


def _in_words(error: Exception, timeout_s: float) -> str:
    if isinstance(error, Failure):
        return f"{error.message} {error.fix}"
    if isinstance(error, TimeoutError | httpx2.TimeoutException):
        return f"there was no answer in {timeout_s:g} s. RunPod may have no free GPU; vllm-worker status shows that."
    if isinstance(error, httpx2.HTTPError):
        return f"the endpoint cannot be reached ({type(error).__name__})"
    return str(error) if isinstance(error, CheckError) else f"its reply is not as expected ({type(error).__name__})"


def _missing_setting(reply: Json) -> object:
    return reply.get("error", {}).get("details", {}).get("missing_setting")


class _Checks:
    def __init__(self, client: EndpointClient, say: Say, needs_tools: bool) -> None:
        self._say = say
        self._adapters: list[str] = []
        self._client = client
        self._needs_tools = needs_tools
        self._has_queue = True
        self._chats = True
        self._context = 0
        self._answer_tokens = _TOKENS_FOR_A_SHORT_ANSWER  # until the model has shown what it needs
        self.sample = TEXT

    def in_order(self, is_full: bool) -> Iterator[Callable[[], None]]:
        """Each depends on what those before it found. The job goes first, as only it can wait out a cold start."""
        yield self.reachable
        yield self.job if self._has_queue else self.request
        writes_text = self.sample is TEXT
        if self._has_queue and writes_text:
            yield self.streamed_job
        if self._has_queue:
            yield self.structured_failure
        yield self.models
        if writes_text:
            yield self.openai_stream
            yield self.chat
        if writes_text and self._adapters:
            yield self.adapters
        if writes_text and self._chats:
            yield self.tools
        if is_full:
            full = FullChecks(self._client, self._has_queue, self._context, self._remark)
            if writes_text:
                yield from (full.speed, full.long_streams, full.cancel)
            yield full.report

    def reachable(self) -> None:
        """A load balancer with no worker up yet answers 400 after two minutes, so this waits for as long as it may."""
        while True:
            response = self._client.send("/health")
            if is_from_the_worker(response) or response.status_code not in (400, *GATEWAY_HICCUPS):
                break
            self._remark(f"no worker is up yet (HTTP {response.status_code}); waiting")
            time.sleep(_BETWEEN_LOOKS_S)
        self._has_queue = "jobs" in self._client.ask("/health")  # otherwise it is in HTTP mode

    def job(self) -> None:
        self._find_task(lambda sample: self._reply_to_job(sample.job))

    def request(self) -> None:
        self._find_task(lambda sample: self._reply(sample.route, sample.body))

    def _find_task(self, ask: Callable[[Sample], Json]) -> None:
        errors = []
        for sample in SAMPLES:
            reply = ask(sample)
            if "error" not in reply:
                self.sample = sample
                return expect(sample.answer(reply), "the answer is empty")
            errors.append(json.dumps(reply["error"]))
            expect(is_another_task(reply["error"]), errors[-1])
        raise CheckError(errors[0])

    def streamed_job(self) -> None:
        chunks: list[Any] = []
        batch: Json = {"status": "IN_QUEUE"}
        with self._client.job(TEXT.body | {"stream": True}) as job_id:
            while batch["status"] in UNFINISHED:
                time.sleep(0.2)
                batch = self._client.ask(f"/stream/{job_id}")
                chunks += batch["stream"]
        expect(batch["status"] == "COMPLETED" and chunks, f"it ended {batch['status']} after {len(chunks)} chunks")

    def structured_failure(self) -> None:
        error = self._reply_to_job({"route": "/no/such/route"}).get("error", {})
        expect(error.get("code") == Code.ROUTE_NOT_ALLOWED, "a private route was not refused")

    def models(self) -> None:
        models = self._client.ask("/openai/v1/models")["data"]
        expect(models, "no model is listed")
        self._context = models[0].get("max_model_len") or 0
        self._adapters = [model["id"] for model in models if model.get("parent")]

    def openai_stream(self) -> None:
        response = self._client.send_patiently(f"/openai{routes.COMPLETIONS}", TEXT.body | {"stream": True})
        expect(response.is_success, f"HTTP {response.status_code}")
        events = list(events_of(response))
        expect(events[-1] is None, "the stream does not end with [DONE]")
        expect(any(choice["text"] for choice in choices_in(events)), "the answer is empty")

    def chat(self) -> None:
        reply = self._reply(routes.CHAT, self._short_question())
        if _missing_setting(reply) == "CUSTOM_CHAT_TEMPLATE":
            self._chats = False
            return self._remark("The model has no chat template, so it serves only prompts.")
        self._answer_tokens = max(_LEAST_TOKENS_FOR_AN_ADAPTER, 4 * reply.get("usage", {}).get("completion_tokens", 0))
        return self._remark(f"Asked who it is, it says: {quoted(self._judged(reply, 'The model'), 300)}")

    def adapters(self) -> None:
        for name in self._adapters[:_MOST_ADAPTERS]:
            if self._chats:
                self._judged(self._reply(routes.CHAT, self._short_question() | {"model": name}), quoted(name))
            else:
                reply = self._reply(routes.COMPLETIONS, TEXT.body | {"model": name})
                expect("error" not in reply, f"{quoted(name)} fails: {json.dumps(reply.get('error'))}")
        if self._adapters[_MOST_ADAPTERS:]:
            self._remark(f"Only the first {_MOST_ADAPTERS} of {len(self._adapters)} adapters are called.")

    def _short_question(self) -> Json:
        tokens = min(_TOKENS_FOR_A_SHORT_ANSWER, self._answer_tokens, self._context // 2 or self._answer_tokens)
        return {"messages": [{"role": "user", "content": _SHORT_QUESTION}], "max_tokens": tokens, "seed": 0}

    def _judged(self, reply: Json, who: str) -> str:
        """Returns the answer."""
        expect("error" not in reply, f"{who} fails: {json.dumps(reply.get('error'))}")
        choice = reply["choices"][0]
        content = (choice["message"].get("content") or "").strip()
        if choice["finish_reason"] != "length":
            expect(content, f"{who} finished a reply with no content. Check REASONING_PARSER and the chat template.")
        elif content:
            self._remark(
                f"{who} did not stop after a short question. Its template may not end turns as it was trained to."
            )
        else:
            self._remark(f"{who} was still thinking when its tokens ran out. ENABLE_THINKING=false answers at once.")
        return content

    def _remark(self, text: str) -> None:
        self._say(f"       {text}")

    def tools(self) -> None:
        """A model has tools if they make its prompt longer."""
        body: Json = {"messages": _QUESTION, "tools": [_TOOL]}
        tokens = self._reply(routes.TOKENIZE, body).get("count", 0)
        if tokens <= self._reply(routes.TOKENIZE, {"messages": _QUESTION}).get("count", 0):
            return self._remark("The model has no tools, so none is called.")
        if tokens >= self._context:
            return self._remark("The context is too short for a tool, so none is called.")
        reply = self._reply(routes.CHAT, body | {"max_tokens": min(_TOKENS_FOR_A_CALL, self._context - tokens)})
        error = reply.get("error")
        if error and _missing_setting(reply) == "TOOL_CALL_PARSER":
            complaint = f"The model has tools, but the endpoint refuses them. {error['fix']}"
            expect(not self._needs_tools, complaint)
            return self._remark(complaint)
        expect(not error, json.dumps(error))
        if reply["choices"][0]["message"].get("tool_calls"):
            return self._remark("The model called the tool.")
        return self._remark("The model answered without a call. If it never makes one, check TOOL_CALL_PARSER.")

    def _reply(self, route: str, body: Json) -> Json:
        """A queue's gateway loses the cause of a failure, so there this is a job."""
        if self._has_queue:
            return self._reply_to_job({"route": route, "body": body})
        return dict(self._client.send_patiently(route, body).json())

    def _reply_to_job(self, job_input: Json) -> Json:
        job = self._client.run_job(job_input)
        if job["status"] == "COMPLETED":
            return dict(job["output"][0])
        error = job.get("error", job["status"])
        expect(error.startswith("{"), error)
        return {"error": json.loads(error)}
