"""Real vLLM is killed, stopped and run out of memory under real jobs."""

import signal

import pytest

from tests.support import SMOLLM2
from tests.support.endpoint import chat, completion, deployed, events_in, failure_of, text_in
from tests.support.processes import WITH_FAULTS, is_running, wait_until

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def endpoint(smollm2_folder):
    env = {"MODEL_NAME": SMOLLM2, "MAX_ENGINE_RESTARTS": "20", "ENGINE_STALL_TIMEOUT": "2", "MAX_CONCURRENCY": "8"}
    with deployed(env | WITH_FAULTS) as endpoint:
        yield endpoint


def with_fields(job, **fields):
    return job | {"openai_input": job["openai_input"] | fields}


def interrupted(endpoint, jobs, harm):
    """Streams the jobs, and harms the engine once each has sent something. Gives their events and their ends."""
    ids = [endpoint.submit(with_fields(job, **WITH_USAGE)) for job in jobs]
    readers = [endpoint.chunks(job_id) for job_id in ids]
    beginnings = [[next(reader), next(reader)] for reader in readers]
    restarts = endpoint.worker.log.count("Ready again")
    harm()
    streams = [events_in([*beginning, *reader]) for beginning, reader in zip(beginnings, readers, strict=True)]
    endpoint.worker.wait_for_log("Ready again", restarts + 1)
    return streams, [endpoint.wait(job_id) for job_id in ids]


def assert_same(events, whole):
    (choice,) = whole["choices"]
    assert text_in(events) == (choice.get("text") or choice["message"]["content"])
    assert len({event["id"] for event in events[:-1]}) == 1
    choices = [each for event in events[:-1] for each in event["choices"]]
    assert [each["finish_reason"] for each in choices if each["finish_reason"]] == [choice["finish_reason"]]
    assert sum("role" in each.get("delta", {}) for each in choices) == ("message" in choice)
    for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert events[-2]["usage"][key] == whole["usage"][key]
    assert events[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("victim", "how", "diagnosis"),
    [
        ("engine_core", signal.SIGKILL, "engine_dead: The engine died of SIGKILL"),
        ("engine_process", signal.SIGKILL, "engine_dead: The engine died of SIGKILL"),
        ("fork_server", signal.SIGKILL, "engine_dead: The engine died of SIGKILL"),
        ("engine_core", signal.SIGSTOP, "engine_hung"),
        ("engine_process", signal.SIGSTOP, "engine_hung"),
    ],
)
def test_streams_go_on_as_if_nothing_had_happened(endpoint, victim, how, diagnosis):
    jobs = [chat(max_tokens=40), completion(max_tokens=40), completion(max_tokens=40, presence_penalty=1.5)]
    wholes = [endpoint.output(job) for job in jobs]
    old = [endpoint.worker.engine_core(), endpoint.worker.engine_process()]
    unstreamed = endpoint.submit(jobs[0])
    streams, ends = interrupted(endpoint, jobs, lambda: getattr(endpoint.worker, victim)().send_signal(how))
    for events, whole, end in zip(streams, wholes, ends, strict=True):
        assert_same(events, whole)
        assert_same(events_in(end["output"]), whole)
    assert endpoint.wait(unstreamed)["output"][0]["choices"] == wholes[0]["choices"]
    assert diagnosis in endpoint.worker.log.rpartition("The engine is down")[2].partition("\n")[0]
    assert not any(map(is_running, old))


def test_a_stop_string_that_spans_an_out_of_memory_error_is_honoured(endpoint, tmp_path):
    before, after = (endpoint.output(chat(max_tokens=n))["choices"][0]["message"]["content"] for n in (18, 23))
    job = chat(max_tokens=30, stop=after.removeprefix(before))
    whole = endpoint.output(job)
    fault = {"fault": "oom", "after": 21, "once": str(tmp_path / "fired")}
    events = events_in(endpoint.chunks(endpoint.submit(with_fields(job, vllm_xargs=fault, **WITH_USAGE))))
    assert (tmp_path / "fired").exists()
    assert whole["choices"][0]["finish_reason"] == "stop"
    assert_same(events, whole)
    assert "gpu_out_of_memory: The engine ran out of GPU memory: it asked for 896 MiB" in endpoint.worker.log
    assert "To make it permanent, set KV_CACHE_MEMORY_BYTES=" in endpoint.worker.log


def test_a_sampled_stream_goes_on_and_one_that_cannot_fails_as_retryable(endpoint):
    sampled = completion(max_tokens=50, temperature=1, ignore_eos=True)
    jobs = [sampled, with_fields(sampled, n=2)]
    (one, two), ends = interrupted(endpoint, jobs, lambda: endpoint.worker.engine_core().kill())
    assert (ends[0]["status"], one[-2]["usage"]["completion_tokens"]) == ("COMPLETED", 50)
    assert two[-1]["error"] == failure_of(ends[1])
    assert (two[-1]["error"]["code"], two[-1]["error"]["retryable"]) == ("engine_dead", True)


def test_no_job_is_taken_while_the_engine_is_down(endpoint):
    endpoint.output(completion())
    fork_server, downs = endpoint.worker.fork_server(), endpoint.worker.log.count("The engine is down")
    endpoint.worker.engine_core().kill()
    endpoint.worker.wait_for_log("The engine is down", downs + 1)
    (starting,) = wait_until(fork_server.children)
    starting.suspend()
    wait_until(lambda: not endpoint.open_polls)
    job_id = endpoint.submit(completion())
    endpoint.http.get(f"/stream/{job_id}")  # waits a second for news
    assert endpoint.status(job_id)["status"] == "IN_QUEUE"
    starting.resume()
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


def test_a_poison_job_fails_alone_and_its_words_do_not_steer_the_diagnosis(endpoint):
    good = completion(max_tokens=40)
    expected = endpoint.output(good)["choices"][0]["text"]
    ids = [endpoint.submit(with_fields(good, stream=bool(number))) for number in range(3)]
    words = "CUDA out of memory. Tried to allocate 1.00 GiB\n  what():  CUDA error: an illegal memory access"
    poison = endpoint.submit(completion(stop=[words], vllm_xargs={"fault": words, "after": 2}))
    failure = failure_of(endpoint.wait(poison))
    assert (failure["code"], failure["retryable"]) == ("engine_dead", False)
    assert "CUDA" not in failure["message"]
    assert endpoint.wait(ids[0])["output"][0]["choices"][0]["text"] == expected
    assert [text_in(events_in(endpoint.chunks(job_id))) for job_id in ids[1:]] == [expected] * 2


def test_a_long_prefill_and_a_paused_container_are_no_hang(endpoint):
    endpoint.output(completion())
    downs = endpoint.worker.log.count("The engine is down")
    job_id = endpoint.submit(completion([7] * 3000, max_tokens=2))
    wait_until(lambda: endpoint.status(job_id)["status"] == "IN_PROGRESS")
    family = endpoint.worker.family()
    for process in family:
        process.suspend()
    for _ in range(3):
        endpoint.http.get(f"/stream/{job_id}")  # a second each
    for process in family:
        process.resume()
    assert endpoint.wait(job_id)["status"] == "COMPLETED"
    assert endpoint.worker.log.count("The engine is down") == downs


def test_a_model_worker_in_its_own_process_as_on_several_gpus(one_layer, tmp_path):
    apart = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "DISTRIBUTED_EXECUTOR_BACKEND": "mp"}
    with deployed(one_layer | WITH_FAULTS | apart) as endpoint:
        expected = endpoint.output(completion(vllm_xargs={"fault": "oom", "once": str(tmp_path / "fired")}))
        assert "gpu_out_of_memory: The engine ran out of GPU memory: it asked for 896 MiB" in endpoint.worker.log
        next(process for process in endpoint.worker.family() if "VLLM::Worker" in process.cmdline()).kill()
        assert endpoint.output(completion())["choices"] == expected["choices"]
        assert endpoint.worker.log.count("Ready again") == 2
