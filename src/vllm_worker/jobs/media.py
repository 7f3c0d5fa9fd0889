"""Fetches a request's media URLs and puts them inline.

vLLM would fetch any address, private ones included. Here the address is checked on the socket that is about to
connect, so a name cannot resolve to one address for the check and to another for the fetch. Every
redirect is checked in the same way.
"""

import asyncio
import base64
import ipaddress
import itertools
import re
import socket
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from vllm_worker import __version__
from vllm_worker.config.deployment import Deployment
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.jobs.calls import Body
from vllm_worker.jobs.job import Aside
from vllm_worker.jobs.memory import Share

_URL_KEYS = ("image_url", "video_url", "audio_url")
# Free-form JSON, text, or token ids.
_NO_MEDIA = (
    *("tools", "response_format", "structured_outputs", "tool_calls", "prompt", "tokens", "allowed_token_ids"),
    *("metadata", "chat_template_kwargs", "vllm_xargs", "logit_bias"),
)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_HOPS = 10
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 5
_IS_ENCODED = re.compile(r"https?://[a-z0-9.:-]+/[!-~]*")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_UNKNOWN_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_UNKNOWN_NAME_IN_C_ARES = (1, 4, 8)  # no data, not found, a bad name
_INLINE = "Send the media inline as a data: URL, or from a public address."


@dataclass(frozen=True)
class _Slot:
    holder: Body
    key: str
    kind: str  # image, video or audio


async def inline_media(
    body: Body, deployment: Deployment, aside: Aside = nullcontext, memory: Share | None = None
) -> None:
    # A chat's documents are data for its template. Those of a reranker may be images.
    slots = list(_slots(body | {"documents": None} if "messages" in body else body))
    _check_clips(slots, deployment.settings.max_media_clips)
    await _fill([slot for slot in slots if slot.key != "data"], deployment, aside, memory)

    texts = [slot.holder[slot.key] for slot in slots if slot.kind != "audio"]
    texts += body["images"] if isinstance(body.get("images"), list) else []  # of Cohere's /v2/embed
    if texts:
        from vllm_worker.jobs.pixels import check_pixels  # slow to import, and most models see no images

        # The commas are those after a data: URL's type, and those between the frames of video/jpeg.
        images = (image for text in texts if isinstance(text, str) for image in text.split(","))
        await asyncio.to_thread(check_pixels, images, deployment.settings.max_request_pixels)


def _check_clips(slots: list[_Slot], most_clips: int) -> None:
    """vLLM bounds what each clip may take once it is decoded, and not their sum."""
    if sum(slot.kind != "image" for slot in slots) > most_clips:
        message = f"The request has more than {most_clips} audio and video clips."
        raise invalid_request(message, "Split the request, or raise MAX_MEDIA_CLIPS on the endpoint.")


async def inline_audio(
    body: Body, deployment: Deployment, aside: Aside = nullcontext, memory: Share | None = None
) -> None:
    """Leaves `file` as a data: URL in base64."""
    if isinstance(body.get("file"), str):
        await _fill([_Slot(body, "file", "audio")], deployment, aside, memory)
    if not (isinstance(body.get("file"), str) and re.match(r"(?i)data:[^,]{0,200};base64,.", body["file"])):
        raise invalid_request("file is neither a data: URL in base64 nor a public URL.", _INLINE, "file")


async def _fill(candidates: list[_Slot], deployment: Deployment, aside: Aside, memory: Share | None) -> None:
    settings = deployment.settings
    slots = [slot for slot in candidates if _needs_fetch(slot.holder[slot.key], deployment)]
    if not slots:
        return
    if len(slots) > settings.max_media_urls:
        message = f"The request has more than {settings.max_media_urls} media URLs."
        raise invalid_request(message, "Split the request, or raise MAX_MEDIA_URLS on the endpoint.")

    make_socket = None if settings.allow_private_media_urls else _public_socket
    connector = aiohttp.TCPConnector(socket_factory=make_socket)
    headers = {"User-Agent": f"vllm-worker/{__version__}"}
    async with aside(), aiohttp.ClientSession(connector=connector, headers=headers) as session:
        fetcher = _Fetcher(session, deployment, settings.max_media_bytes, memory or Share())
        try:
            async with asyncio.TaskGroup() as group:
                for slot in slots:
                    group.create_task(fetcher.fill(slot))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _slots(node: Any) -> Iterator[_Slot]:
    """Media are parts of a list of contents."""
    if isinstance(node, list) and set(map(type, node)) != {int}:
        for item in node:
            if isinstance(item, dict):
                yield from _slots_of_a_part(item)
            if isinstance(item, dict | list):
                yield from _slots(item)
    elif isinstance(node, dict) and node.get("type") != "tool_use":
        for key, value in node.items():
            if key not in _NO_MEDIA:
                yield from _slots(value)


def _slots_of_a_part(part: Body) -> Iterator[_Slot]:
    for key in _URL_KEYS:
        kind = key.removesuffix("_url")
        if isinstance(part.get(key), str):
            yield _Slot(part, key, kind)
        elif isinstance(part.get(key), dict) and isinstance(part[key].get("url"), str):
            yield _Slot(part[key], "url", kind)
    if isinstance(part.get("input_audio"), dict) and isinstance(part["input_audio"].get("data"), str):
        yield _Slot(part["input_audio"], "data", "audio")
    if part.get("type") == "image" and isinstance(part.get("source"), dict):  # Anthropic's
        source = part["source"]
        yield from (_Slot(source, key, "image") for key in ("url", "data") if isinstance(source.get(key), str))


def _needs_fetch(text: str, deployment: Deployment) -> bool:
    if text[:5].lower() == "data:" or not text:
        return False
    if text.strip()[:5].lower() == "file:" and "allowed_local_media_path" in deployment.options:
        return False  # vLLM keeps it within that folder
    _checked_url(text, deployment)
    return True


def _checked_url(text: str, deployment: Deployment, base: URL | None = None) -> URL:
    text = text.strip()
    try:
        url = URL(text, encoded=bool(_IS_ENCODED.fullmatch(text)))  # quoting it anew would spoil a signature
        url = base.join(url) if base else url
        is_on_the_web = url.scheme in ("http", "https") and url.host
    except ValueError:
        is_on_the_web = False
    if not is_on_the_web:
        raise invalid_request("A media URL is neither http, https nor data. Local files are refused.", _INLINE)
    domains = deployment.options.get("allowed_media_domains")
    if domains and url.host not in domains:
        whose = "The host to which a media URL redirects" if base else "A media URL's host"
        message = f"{whose} is not among ALLOWED_MEDIA_DOMAINS."
        raise invalid_request(message, f"Use {', '.join(domains)}.")
    return url


def is_public(address_text: str) -> bool:
    address = ipaddress.ip_address(address_text.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):  # several kinds of IPv6 address lead to an IPv4 one
        embedded = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 or int(address) < 2**32 else None
        if address.is_site_local:
            return False
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast


class _PrivateAddressError(PermissionError):
    """aiohttp passes on only an OSError."""


def _public_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, address = address_info
    if not is_public(str(address[0])):
        raise _PrivateAddressError
    return socket.socket(family, kind, protocol)


@dataclass(eq=False)
class _HiccupError(Exception):
    """The next try may succeed."""

    cause: str
    retry_after_s: float = 0


@dataclass
class _Fetcher:
    session: aiohttp.ClientSession
    deployment: Deployment
    left_bytes: int
    memory: Share
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))  # waiting for one is not timed

    async def fill(self, slot: _Slot) -> None:
        settings = self.deployment.settings
        timeout_s = getattr(settings, f"vllm_{slot.kind}_fetch_timeout")
        for number in itertools.count(1):
            try:
                async with self.turns:
                    slot.holder[slot.key] = await self._try(slot.holder[slot.key], timeout_s)
                return
            except _HiccupError as hiccup:
                if number >= settings.vllm_media_fetch_max_retries or hiccup.retry_after_s > _LONGEST_PAUSE_S:
                    message = f"A media URL could not be fetched for now ({hiccup.cause})."
                    raise Failure(Code.DOWNLOAD_FAILED, message, "Retry, or send the media inline.") from None
                await asyncio.sleep(
                    max(hiccup.retry_after_s, min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 4 ** (number - 1)))
                )

    async def _try(self, text: str, timeout_s: float) -> str:
        """No error's text is passed on. It holds the URL, which may be signed."""
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                return await self._follow(_checked_url(text, self.deployment), deadline)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
            if isinstance(cause, _PrivateAddressError):
                fix = f"{_INLINE} ALLOW_PRIVATE_MEDIA_URLS=true on the endpoint lifts this."
                raise invalid_request("A media URL leads to a private, loopback or link-local address.", fix) from None
            if isinstance(error, ValueError | aiohttp.ClientSSLError) or _is_unknown_name(error):
                raise _unreachable(type(error).__name__) from None
            raise _HiccupError(type(error).__name__) from None

    async def _follow(self, url: URL, deadline: asyncio.Timeout) -> str:
        for _ in range(_MOST_HOPS):
            async with self.session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    content = await self._read(response, deadline)
                    return f"data:{response.content_type};base64,{base64.b64encode(content).decode()}"
                if response.status in (408, 429) or response.status >= 500:
                    retry_after = response.headers.get("Retry-After", "")
                    raise _HiccupError(f"HTTP {response.status}", float(retry_after) if retry_after.isdecimal() else 0)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _unreachable(f"HTTP {response.status}")
                if not self.deployment.settings.vllm_media_url_allow_redirects:
                    message = "A media URL redirects, and VLLM_MEDIA_URL_ALLOW_REDIRECTS is off."
                    raise invalid_request(message, "Send the final URL.")
                url = _checked_url(response.headers["Location"], self.deployment, base=url)
        raise _unreachable(f"more than {_MOST_HOPS} redirects")

    async def _read(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> bytearray:
        content = bytearray()
        held_bytes = 0
        try:
            async for chunk in response.content.iter_any():
                self.left_bytes -= len(chunk)
                content += chunk
                if self.left_bytes < 0:
                    raise invalid_request("The request's media is too large.", "Send less, or raise MAX_MEDIA_BYTES.")
                inline_bytes = len(chunk) * 4 // 3
                await self._wait_for_memory(inline_bytes, deadline)
                self.memory.add(inline_bytes)
                held_bytes += inline_bytes
        except (aiohttp.ClientError, asyncio.CancelledError):
            self.left_bytes += len(content)
            self.memory.add(-held_bytes)
            raise
        return content

    async def _wait_for_memory(self, more_bytes: int, deadline: asyncio.Timeout) -> None:
        """The time for a try stands still meanwhile, as the wait is no fault of the server's."""
        if self.memory.has_room(more_bytes):
            return
        now_s = asyncio.get_running_loop().time
        left_s = (deadline.when() or 0) - now_s()
        deadline.reschedule(None)
        await self.memory.wait_for_room(more_bytes)
        deadline.reschedule(now_s() + left_s)


def _is_unknown_name(error: Exception) -> bool:
    """Any other failure of a look-up may pass. aiohttp asks c-ares if that is installed, and else the system."""
    if not isinstance(error, aiohttp.ClientConnectorDNSError):
        return False
    from_c_ares = error.os_error.__cause__
    if from_c_ares and from_c_ares.args:
        return from_c_ares.args[0] in _UNKNOWN_NAME_IN_C_ARES
    return error.os_error.errno in _UNKNOWN_NAME


def _unreachable(cause: str) -> Failure:
    return invalid_request(f"A media URL could not be fetched ({cause}).", "Check the URL, or send the media inline.")
