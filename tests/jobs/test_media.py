"""Only loopback servers of the tests' own are ever contacted. Other addresses are judged as text."""

import asyncio
import base64
import io
import socket

import aiodns
import aiohttp
import pytest
from aiohttp import web
from PIL import Image

from tests.support.endpoint import serving
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.failures import Failure
from vllm_worker.jobs.media import inline_media, is_public
from vllm_worker.jobs.memory import RequestMemory

ALLOWED = {"ALLOW_PRIVATE_MEDIA_URLS": "true"}
INLINED = "data:image/png;base64,cG5n"
PARTS = [
    lambda url: {"type": "image_url", "image_url": {"url": url}},
    lambda url: {"type": "input_image", "image_url": url},
    lambda url: {"type": "video_url", "video_url": {"url": url}},
    lambda url: {"type": "image", "source": {"type": "url", "url": url}},
]


@pytest.fixture
def asked():
    return []


@pytest.fixture
async def server(asked):
    async def handle(request):
        asked.append(request.path)
        hiccup = 200 if asked[1:] else 429
        status = {"/moved": 302, "/gone": 404, "/down": 503, "/hiccup": hiccup}.get(request.path, 200)
        headers = {"Content-Type": "image/png", "Location": request.query.get("to", "/a.png")}
        return web.Response(status=status, body=b"png", headers=headers)

    async with serving(handle) as url:
        yield url


async def inlined(part, **env):
    body = {"messages": [{"role": "user", "content": [part]}]}
    await inline_media(body, read_deployment({"MODEL_NAME": "org/model"} | env, WITHOUT_ENGINE))
    return body["messages"][0]["content"][0]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_a_private_address_is_refused_before_it_is_contacted(server, asked, part, host):
    with pytest.raises(Failure, match="private, loopback or link-local"):
        await inlined(part(server.replace("127.0.0.1", host)))
    assert asked == []


@pytest.mark.parametrize("part", PARTS)
async def test_a_public_address_is_fetched_and_inline_media_is_left_alone(server, monkeypatch, part):
    monkeypatch.setattr("vllm_worker.jobs.media.is_public", lambda address: address == "127.0.0.1")
    assert await inlined(part(f"{server}/a.png")) == await inlined(part(INLINED)) == part(INLINED)


@pytest.mark.parametrize(
    ("path", "env", "words"),
    [
        ("/moved", {"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}, "redirects"),
        ("/moved?to=/moved?to=file:///a.png", {}, "Local files are refused"),
        ("/moved?to=http://localhost/a.png", {"ALLOWED_MEDIA_DOMAINS": "127.0.0.1"}, "redirects is not among"),
        ("/gone?signature=secret", {}, "HTTP 404"),
        ("/large", {"MAX_MEDIA_BYTES": "2"}, "MAX_MEDIA_BYTES"),
        ("/other", {"ALLOWED_MEDIA_DOMAINS": "images.example"}, "ALLOWED_MEDIA_DOMAINS"),
    ],
)
async def test_what_is_refused_even_from_an_allowed_address(server, asked, path, env, words):
    with pytest.raises(Failure, match=words) as raised:
        await inlined(PARTS[0](server + path), **ALLOWED, **env)
    assert "/a.png" not in asked
    assert "secret" not in raised.value.to_json()


@pytest.mark.parametrize("scheme", ["file://", " FILE://", ""])
async def test_local_files_are_refused(tmp_path, scheme):
    with pytest.raises(Failure, match="Local files are refused"):
        await inlined(PARTS[0](f"{scheme}{tmp_path}/a.png"), **ALLOWED)


async def test_a_tools_arguments_are_not_media(server):
    call = {"type": "tool_use", "input": {"image_url": server}}
    assert (await inlined(call))["input"] == {"image_url": server}


def test_which_addresses_are_public():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1 ::1 fe80::1%eth0 fd00::1"
    in_disguise = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1"
    assert [address for address in f"{private} {in_disguise}".split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822"]))


async def test_waiting_for_a_turn_does_not_count_against_a_urls_time(monkeypatch):
    began, answered, most = [], set(), 0
    get = aiohttp.ClientSession.get
    monkeypatch.setattr(aiohttp.ClientSession, "get", lambda *args, **kwargs: began.append(1) or get(*args, **kwargs))

    async def handle(request):
        nonlocal most
        most = max(most, len(began) - len(answered))  # whose time is running
        await asyncio.sleep(0.01)
        answered.add(request.path)
        return web.Response(body=b"png")

    async with serving(handle) as url:
        body = {"messages": [{"role": "user", "content": [PARTS[0](f"{url}/{n}") for n in range(32)]}]}
        await inline_media(body, read_deployment({"MODEL_NAME": "org/model"} | ALLOWED, WITHOUT_ENGINE))
    assert (len(answered), most) == (32, 8)


@pytest.mark.parametrize("path", ["/moved", "/hiccup"])
async def test_a_redirect_is_followed_and_a_hiccup_survived(server, path):
    assert await inlined(PARTS[0](server + path), **ALLOWED) == PARTS[0](INLINED)


async def test_a_host_that_stays_down_is_retryable(server, asked):
    with pytest.raises(Failure, match="HTTP 503") as raised:
        await inlined(PARTS[0](f"{server}/down"), **ALLOWED, VLLM_MEDIA_FETCH_MAX_RETRIES="2")
    assert (raised.value.retryable, len(asked)) == (True, 2)


async def test_a_redirect_to_a_private_address_is_refused(server, asked, monkeypatch):
    monkeypatch.setattr("vllm_worker.jobs.media.is_public", lambda address: not asked)
    with pytest.raises(Failure, match="private, loopback or link-local"):
        await inlined(PARTS[0](f"{server}/moved?to={server.replace('127.0.0.1', 'localhost')}/a.png"))
    assert asked == ["/moved"]


@pytest.mark.parametrize(
    ("number", "c_ares_code", "is_retryable"),
    [(socket.EAI_AGAIN, None, True), (socket.EAI_NONAME, None, False), (None, 12, True), (None, 4, False)],
)
async def test_a_name_that_cannot_be_looked_up_for_now_is_retryable(monkeypatch, number, c_ares_code, is_retryable):
    async def look_up(*arguments, **options):
        raise OSError(number, "No answer") from (c_ares_code and aiodns.error.DNSError(c_ares_code, "No answer"))

    monkeypatch.setattr(aiohttp.resolver.DefaultResolver, "resolve", look_up)
    with pytest.raises(Failure) as raised:
        await inlined(PARTS[0]("http://media.invalid/a.png"), VLLM_MEDIA_FETCH_MAX_RETRIES="1")
    assert raised.value.retryable == is_retryable


async def test_all_requests_together_hold_no_more_media_than_the_bound_and_all_are_served():
    media_bytes, held_bytes, shares = 1_500_000, [], []
    memory = RequestMemory(max_bytes=3 * media_bytes)
    env = ALLOWED | {"MODEL_NAME": "org/model", "VLLM_AUDIO_FETCH_TIMEOUT": "1", "VLLM_MEDIA_FETCH_MAX_RETRIES": "1"}

    async def handle(request):
        return web.Response(body=bytes(media_bytes))

    async def request(url):
        with memory.share() as share:
            shares.append(share)
            body = {"messages": [{"content": [{"audio_url": url}]}]}
            await inline_media(body, read_deployment(env, WITHOUT_ENGINE), memory=share)
            held_bytes.append(sum(each.size_bytes for each in shares))
            await asyncio.sleep(0.15)  # so the last ones wait for longer than a try may take

    async with serving(handle) as url:
        await asyncio.gather(*(request(url) for _ in range(16)))
    assert len(held_bytes) == 16
    assert media_bytes < max(held_bytes) < 3 * media_bytes + 2 * media_bytes + 16 * 2**18


def image(side, kind):
    Image.new("L", (side, side)).save(saved := io.BytesIO(), kind)
    return base64.b64encode(saved.getvalue()).decode()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    "part",
    [
        lambda data: PARTS[0](f"data:image/png;base64,{data}"),
        lambda data: PARTS[2](f"data:video/jpeg;base64,{image(1, 'JPEG')},{data}"),
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
    ],
)
async def test_pixels_are_counted_from_the_headers(kind, part):
    await inlined(part(image(99, kind)), MAX_REQUEST_PIXELS="10k")
    with pytest.raises(Failure, match="MAX_REQUEST_PIXELS"):
        await inlined(part(image(101, kind)), MAX_REQUEST_PIXELS="10k")
