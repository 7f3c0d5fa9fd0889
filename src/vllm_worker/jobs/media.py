"""Fetches a request's media URLs and puts them inline.

vLLM would fetch any address, private ones included. Here the address is checked on the socket that is about to
connect, so a name cannot resolve to one address for the check and to another for the fetch.
"""

import asyncio
import base64
import ipaddress
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from vllm_worker import __version__
from vllm_worker.config.deployment import Deployment
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.jobs.calls import Body

_URL_KEYS = ("image_url", "video_url", "audio_url")
# Free-form JSON, text, or token ids.
_NO_MEDIA = ("tools", "response_format", "structured_outputs", "tool_calls", "prompt", "tokens", "allowed_token_ids")
_MAX_URLS = 64
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_INLINE = "Send the media inline as a data: URL, or from a public address."


@dataclass(frozen=True)
class _Slot:
    holder: Body
    key: str


async def inline_media(body: Body, deployment: Deployment) -> None:
    await _fill(list(_slots(body)), deployment)


async def inline_audio(body: Body, deployment: Deployment) -> None:
    """Leaves `file` as a data: URL in base64."""
    if isinstance(body.get("file"), str):
        await _fill([_Slot(body, "file")], deployment)
    if not (isinstance(body.get("file"), str) and re.match(r"(?i)data:[^,]{0,200};base64,.", body["file"])):
        raise invalid_request("file is neither a data: URL in base64 nor a public URL.", _INLINE, "file")


async def _fill(candidates: list[_Slot], deployment: Deployment) -> None:
    slots = [slot for slot in candidates if _needs_fetch(slot.holder[slot.key], deployment)]
    if not slots:
        return
    if len(slots) > _MAX_URLS:
        raise invalid_request(f"The request has more than {_MAX_URLS} media URLs.", "Split the request.")
    guard = _Guard()
    make_socket = None if deployment.settings.allow_private_media_urls else guard.public_socket
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=make_socket),
        timeout=_TIMEOUT,
        headers={"User-Agent": f"vllm-worker/{__version__}"},
    ) as session:
        fetcher = _Fetcher(session, deployment.settings.max_media_bytes)
        try:
            async with asyncio.TaskGroup() as group:
                for slot in slots:
                    group.create_task(fetcher.fill(slot))
        except ExceptionGroup as errors:
            raise guard.refusal or errors.exceptions[0] from None


def _slots(node: Any) -> Iterator[_Slot]:
    if isinstance(node, list) and set(map(type, node)) != {int}:
        for item in node:
            if isinstance(item, dict | list):
                yield from _slots(item)
    elif isinstance(node, dict) and node.get("type") != "tool_use":
        for key, value in node.items():
            is_anthropic_image = key == "source" and node.get("type") == "image"
            if key in _URL_KEYS and isinstance(value, str):
                yield _Slot(node, key)
            elif (key in _URL_KEYS or is_anthropic_image) and isinstance(value, dict):
                if isinstance(value.get("url"), str):
                    yield _Slot(value, "url")
            elif key not in _NO_MEDIA:
                yield from _slots(value)


def _needs_fetch(text: str, deployment: Deployment) -> bool:
    if text[:5].lower() == "data:" or not text:
        return False
    try:
        url = URL(text.strip())
        scheme = url.scheme
        host = url.host
    except ValueError:
        scheme = ""
        host = None
    if scheme == "file" and "allowed_local_media_path" in deployment.options:
        return False  # vLLM keeps it within that folder
    if scheme not in ("http", "https") or not host:
        raise invalid_request("A media URL is neither http, https nor data. Local files are refused.", _INLINE)
    domains = deployment.options.get("allowed_media_domains")
    if domains and host not in domains:
        raise invalid_request("A media URL's host is not among ALLOWED_MEDIA_DOMAINS.", f"Use {', '.join(domains)}.")
    return True


def is_public(address_text: str) -> bool:
    address = ipaddress.ip_address(address_text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):  # several kinds of IPv6 address lead to an IPv4 one
        embedded = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 or int(address) < 2**32 else None
        if address.is_site_local:
            return False
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast


class _Guard:
    refusal: Failure | None = None  # kept here, as aiohttp passes on only an OSError

    def public_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = address_info
        if is_public(str(address[0])):
            return socket.socket(family, kind, protocol)
        fix = f"{_INLINE} ALLOW_PRIVATE_MEDIA_URLS=true on the endpoint lifts this."
        self.refusal = invalid_request("A media URL leads to a private, loopback or link-local address.", fix)
        raise PermissionError


@dataclass
class _Fetcher:
    session: aiohttp.ClientSession
    left_bytes: int
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))  # waiting for one is not timed

    async def fill(self, slot: _Slot) -> None:
        try:
            async with self.turns, self.session.get(slot.holder[slot.key].strip(), allow_redirects=False) as response:
                if 300 <= response.status < 400:
                    raise invalid_request("A media URL redirects, which is not followed.", "Send the final URL.")
                if response.status != 200:
                    raise _unreachable(f"HTTP {response.status}")
                content = await self._read(response)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _unreachable(type(error).__name__) from None  # its text holds the URL, which may be signed
        slot.holder[slot.key] = f"data:{response.content_type};base64,{base64.b64encode(content).decode()}"

    async def _read(self, response: aiohttp.ClientResponse) -> bytearray:
        content = bytearray()
        async for chunk in response.content.iter_any():
            self.left_bytes -= len(chunk)
            if self.left_bytes < 0:
                raise invalid_request("The request's media is too large.", "Send less, or raise MAX_MEDIA_BYTES.")
            content += chunk
        return content


def _unreachable(cause: str) -> Failure:
    return invalid_request(f"A media URL could not be fetched ({cause}).", "Check the URL, or send the media inline.")
