import base64

import httpx2
import pytest

from vllm_worker.failures import Failure
from vllm_worker.serving.request_bodies import parse_form


def upload(data, content=b"\r\n--sound\xff" * 200_000):
    request = httpx2.Request("POST", "http://unused", data=data, files={"file": ("a.wav", content)})
    return request.read(), request.headers["Content-Type"]


def test_an_upload_becomes_the_body_of_a_job():
    body = parse_form(*upload({"prompt": "é", "language": "", "timestamp_granularities[]": ["word", "segment"]}))
    assert base64.b64decode(body.pop("file").partition(",")[2]) == b"\r\n--sound\xff" * 200_000
    assert body == {"prompt": "é", "language": "", "timestamp_granularities": ["word", "segment"]}


def test_a_form_that_is_cut_or_endless_is_refused():
    content, kind = upload({"model": "m"})
    for broken in (
        (content[:-20], kind),
        (b"junk", kind),
        (content, "multipart/form-data"),
        upload({"a": ["b"] * 200}),
    ):
        with pytest.raises(Failure, match="invalid_request"):
            parse_form(*broken)
