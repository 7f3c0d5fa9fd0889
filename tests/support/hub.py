"""A Hub on loopback that speaks enough of the protocol for the real huggingface_hub client."""

import asyncio
import hashlib
import math
import re
import time
from dataclasses import dataclass, field

from aiohttp import web

COMMIT = "c0ffee" + "0" * 34


@dataclass
class Repo:
    files: dict
    sizes: dict = field(default_factory=dict)  # claimed in place of the real ones
    withheld: tuple = ()  # listed, and not served
    gated: bool = False
    private: bool = False
    revisions: tuple = ("main", COMMIT)
    commit: str = COMMIT  # of its branches
    quantizes: str | None = None  # the repo that it names as its base


class Hub:
    token = "hf_" + "s3cret" * 6

    def __init__(self):
        self.url = None
        self.repos = {}
        self.moved = {}  # the new name of a repo, by its old
        self.requests = []
        self.sent = []  # file, first byte, end
        self.statuses = []  # answers for the next requests
        self.mishaps = []  # for the next downloads of weights: "cut", "stall" or "garble"
        self.held = set()  # files whose downloads wait until they are taken out
        self.limited_until_s = 0
        self.searches = True  # a mirror may not
        self.xet = None  # how Xet's server answers for the weights: "right", "garble" or a status

    def weight_bytes_sent(self, name):
        """Past the header."""
        start = 8 + int.from_bytes(next(r.files[name] for r in self.repos.values() if name in r.files)[:8], "little")
        return sum(max(0, end - max(first, start)) for file, first, end in self.sent if file == name)

    async def handle(self, request):
        self.requests.append(request.path)
        if self.statuses:
            return web.Response(status=self.statuses.pop(0))
        if (wait_s := self.limited_until_s - time.monotonic()) > 0:
            return web.Response(status=429, headers={"RateLimit": f'"api";r=0;t={math.ceil(wait_s)}'})
        for old, new in self.moved.items():
            if old in request.path:
                return web.Response(status=307, headers={"Location": request.path_qs.replace(old, new)})
        if request.path.startswith("/xet/"):
            return self._through_xet(request)
        if request.path == "/api/models" and self.searches:
            base = request.query["filter"].removeprefix("base_model:quantized:")
            return web.json_response([{"id": name} for name, repo in self.repos.items() if repo.quantizes == base])
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", request.path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", request.path)
        repo_id = match and next((name for name in self.repos if name.lower() == match[1].lower()), None)
        repo, offered = self.repos.get(repo_id), request.headers.get("Authorization")
        allowed = offered == f"Bearer {self.token}"
        if repo is None or (repo.private and not allowed):
            return refusal(404 if offered else 401, "RepoNotFound")
        if (match[2] or "main") not in repo.revisions:
            return refusal(404, "RevisionNotFound")
        sizes = {name: len(content) for name, content in repo.files.items()} | repo.sizes
        if listing:
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            return web.json_response({"id": repo_id, "sha": repo.commit, "siblings": siblings})
        if repo.gated and not allowed:
            return refusal(403 if offered else 401, "GatedRepo")
        if match[3] in repo.withheld:
            return web.Response(status=404)
        if match[3] not in repo.files:
            return refusal(404, "EntryNotFound")
        return await self._send(request, match[3], repo.files[match[3]], repo.commit)

    def _through_xet(self, request):
        """A file is one xorb of uncompressed chunks, and both go by its SHA-256."""
        *_, kind, digest = request.path.split("/")
        if digest == "token":
            token = {"casUrl": f"{self.url}/xet", "accessToken": "t", "exp": int(time.time()) + 3600}
            headers = {"X-Xet-Cas-Url": token["casUrl"], "X-Xet-Access-Token": "t"}
            return web.json_response(token, headers=headers | {"X-Xet-Token-Expiration": str(token["exp"])})
        if isinstance(self.xet, int):
            return web.Response(status=self.xet)
        files = {hashlib.sha256(each).hexdigest(): each for repo in self.repos.values() for each in repo.files.values()}
        if digest not in files or "/v2/" in request.path:
            return web.Response(status=404)
        content = _garbled(files[digest]) if self.xet == "garble" else files[digest]
        chunks = [content[start : start + 2**16] for start in range(0, len(content), 2**16)]
        xorb = b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)
        if kind == "xorbs":
            return web.Response(body=xorb, status=206)
        span = {"start": 0, "end": len(chunks)}
        place = {
            "range": span,
            "url": f"{self.url}/xet/xorbs/{digest}",
            "url_range": {"start": 0, "end": len(xorb) - 1},
        }
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return web.Response(status=416)
        term = {"hash": digest, "unpacked_length": len(content), "range": span}
        return web.json_response({"offset_into_first_range": 0, "terms": [term], "fetch_info": {digest: [place]}})

    async def _send(self, request, name, content, commit):
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
        first, end = int(span[1]), min(len(content), int(span[2] or len(content)) + 1)
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}
        if self.xet and name.endswith(".safetensors"):
            headers |= {"X-Xet-Hash": headers["ETag"].strip('"'), "X-Xet-Refresh-Route": f"{self.url}/xet/token"}
        response = web.StreamResponse(status=206 if "Range" in request.headers else 200, headers=headers)
        response.content_length = end - first
        await response.prepare(request)
        if request.method == "HEAD":
            return response
        while name in self.held and not span[2]:
            await asyncio.sleep(0.02)
        mishap = self.mishaps.pop(0) if self.mishaps and name.endswith(".safetensors") and not span[2] else None
        if mishap == "garble":
            content, mishap = _garbled(content), None
        end = (first + end) // 2 if mishap else end
        await response.write(content[first:end])
        self.sent.append((name, first, end))
        if mishap:
            await asyncio.sleep(0.2 if mishap == "cut" else 3600)
            request.transport.close()
        return response


def _garbled(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def refusal(status, code):
    return web.Response(status=status, headers={"X-Error-Code": code})
