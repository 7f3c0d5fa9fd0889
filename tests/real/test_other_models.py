"""Embedding, reranking and vision models on real vLLM."""

import base64

import pytest
from aiohttp import web

from tests.support.endpoint import chat, completion, deployed, in_thread, serving
from tests.support.manual import guide, run_example
from tests.support.processes import cli


def test_embeddings():
    with deployed({"MODEL_NAME": "sentence-transformers/all-MiniLM-L6-v2", "TASK": "embed"}) as endpoint:
        name = endpoint.openai.models.list().data[0].id
        reply = endpoint.openai.embeddings.create(model=name, input=["a cat", "a kitten", "tax law"])
        cat, kitten, law = (item.embedding for item in reply.data)
        assert len(cat) == 384
        assert sum(a * b for a, b in zip(cat, kitten, strict=True)) > sum(a * b for a, b in zip(cat, law, strict=True))

        # Past RunPod's 1 MB for a chunk, the reply is in the result alone.
        job_id = endpoint.submit({"route": "/v1/embeddings", "body": {"input": ["a"] * 200}})
        assert len(endpoint.wait(job_id)["output"][0]["data"]) == 200
        assert list(endpoint.chunks(job_id)) == []
        as_bytes = {"route": "/v1/embeddings", "body": {"input": "a", "encoding_format": "bytes"}}
        assert "base64" in endpoint.failure(as_bytes)["fix"]
        unset = {"route": "/v1/embeddings", "body": {"input": "a", "encoding_format": None}}
        assert len(endpoint.output(unset)["data"][0]["embedding"]) == 384
        assert endpoint.failure(chat())["code"] == "invalid_request"

        assert len(endpoint.output({"route": "/pooling", "body": {"input": "a"}})["data"][0]["data"]) == 384
        assert endpoint.output({"route": "/v2/embed", "body": {"texts": ["a"]}})["embeddings"]["float"]
        assert "FAILED" not in cli("smoke", endpoint.url).stdout
        for text in guide("rag"):
            assert "Paris" in run_example(text, endpoint.url)

        too_long = endpoint.failure({"route": "/v1/embeddings", "body": {"input": ["a", "b " * 600, "c"]}})
        assert (too_long["details"], "truncate_prompt_tokens" in too_long["fix"]) == ({"index": 1}, True)
        endpoint.worker.engine_core().kill()
        assert endpoint.output({"route": "/v1/embeddings", "body": {"input": "a"}})["data"]
        assert "Ready again" in endpoint.worker.log


@pytest.mark.thorough
def test_score_and_rerank():
    documents = ["Bananas are yellow.", "Paris is the capital of France."]
    with deployed({"MODEL_NAME": "cross-encoder/ms-marco-MiniLM-L6-v2"}) as endpoint:
        body = {"query": "What is the capital of France?", "documents": documents}
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            assert endpoint.output({"route": route, "body": body})["results"][0]["index"] == 1
        pairs = {"text_1": body["query"], "text_2": documents}
        wrong, right = endpoint.output({"openai_route": "/v1/score", "openai_input": pairs})["data"]
        assert right["score"] > wrong["score"]
        assert len(endpoint.output({"route": "/classify", "body": {"input": "Paris"}})["data"][0]["probs"]) == 1
        assert cli("smoke", endpoint.url).returncode == 0


def test_images_inline_and_by_url_and_an_adapter_of_the_text_model(lora_adapter):
    def image(red, blue):
        return b"P6 64 64 255 " + bytes([red, 0, blue]) * 64 * 64

    async def serve_blue(request):
        return web.Response(body=image(0, 255), content_type="image/x-portable-pixmap")

    env = {
        "MODEL_NAME": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "LIMIT_MM_PER_PROMPT": "image=1,video=0",
        "MM_PROCESSOR_KWARGS": '{"do_image_splitting": false}',
        "ALLOW_PRIVATE_MEDIA_URLS": "true",
        "LORA_MODULES": f"tuned={lora_adapter}",
    }
    inline_red = f"data:image/x-portable-pixmap;base64,{base64.b64encode(image(255, 0)).decode()}"
    with in_thread(serving(serve_blue)) as url, deployed(env) as endpoint:
        for colour, source in (("red", inline_red), ("blue", url)):
            parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What color is it?"}]
            assert colour in endpoint.output(chat(parts))["choices"][0]["message"]["content"].lower()

        base, tuned = (endpoint.output(completion(model=name, logprobs=0))["choices"] for name in (None, "tuned"))
        assert base != tuned
