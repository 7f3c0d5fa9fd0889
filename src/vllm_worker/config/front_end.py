"""The settings of vLLM's front end that the worker acts on, and those that nobody can.

vLLM's app honours the rest. A test fails when vLLM has one that nobody has sorted.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from vllm_worker.config.values import parse_bool, parse_float, parse_list

# Each is named in a warning, with this reason. A refusal would stop deployments that work.
WITHOUT_EFFECT = {
    "the worker speaks plain HTTP, and RunPod's proxy adds TLS": (
        "SSL_KEYFILE SSL_CERTFILE SSL_CA_CERTS SSL_CERT_REQS SSL_CIPHERS ENABLE_SSL_REFRESH"
    ),
    "the worker has its own HTTP server, before one API process of vLLM's": (
        "UDS API_SERVER_COUNT GRPC GRPC_PORT H11_MAX_HEADER_COUNT H11_MAX_INCOMPLETE_EVENT_SIZE "
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_USE_RUST_FRONTEND VLLM_RUST_FRONTEND_PATH VLLM_USE_RUST_BENCH"
    ),
    "a worker serves by itself, and RunPod balances the load": (
        "HEADLESS HEADLESS_CLIENT_HANDSHAKE_ADDRESS DATA_PARALLEL_SUPERVISOR_PORT DP_SUPERVISOR_PROBE_INTERVAL_S "
        "DP_SUPERVISOR_PROBE_TIMEOUT_S DP_SUPERVISOR_PROBE_FAILURE_THRESHOLD DATA_PARALLEL_EXTERNAL_LB "
        "DATA_PARALLEL_HYBRID_LB DATA_PARALLEL_MULTI_PORT_EXTERNAL_LB"
    ),
    "the worker starts a dead engine again": "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    "the worker fetches media itself, up to MAX_MEDIA_BYTES, and keeps none": (
        "VLLM_MEDIA_CACHE VLLM_MEDIA_CACHE_MAX_SIZE_MB VLLM_MEDIA_CACHE_TTL_HOURS VLLM_MEDIA_CONNECTOR "
        "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB"
    ),
}
_ONLY_OVER_HTTP = ("ALLOWED_ORIGINS", "ROOT_PATH", "SSE_KEEP_ALIVE_INTERVAL", "ENABLE_REQUEST_ID_HEADERS")


@dataclass(frozen=True)
class Switch:
    """A setting that opens routes."""

    variable: str
    routes: str  # a pattern
    needs_one_worker: bool = False  # the routes read or change what one worker holds, and a queue has many


_OF_A_SPLIT_DEPLOYMENT = r"/(v1/[\w/]+/(de)?render|inference/v1/(generate|render_fingerprint|abort_requests))"
SWITCHES = (
    Switch("ENABLE_TOKENIZER_INFO_ENDPOINT", "/tokenizer_info"),
    Switch("ENABLE_SERVER_LOAD_TRACKING", "/load"),
    Switch("VLLM_ENABLE_COHERE_API", "/cohere/v2/chat(/render)?"),
    Switch("ENABLE_SCALE_OUT", _OF_A_SPLIT_DEPLOYMENT),
    Switch("TOKENS_ONLY", _OF_A_SPLIT_DEPLOYMENT),
    Switch("VLLM_ENABLE_RESPONSES_API_STORE", r"/v1/responses/(?!render)[\w.-]+(/cancel)?", needs_one_worker=True),
    Switch("VLLM_ALLOW_RUNTIME_LORA_UPDATING", r"/(v1/(un)?load_lora_adapter|adapters(/.+)?)", needs_one_worker=True),
    Switch("ENABLE_SLEEP_MODE", "/checkpoint/(prepare|restore|status)", needs_one_worker=True),
    Switch("PROFILER_CONFIG", "/(start|stop)_profile", needs_one_worker=True),
    Switch("KV_EVENTS_CONFIG", "/kv_event_sources", needs_one_worker=True),
    Switch("ENABLE_ELASTIC_EP", "/(scale|is_scaling)_elastic_ep", needs_one_worker=True),
    Switch("ENABLE_FAULT_TOLERANCE", r"/fault_tolerance/\w+", needs_one_worker=True),
    Switch(
        "VLLM_SERVER_DEV_MODE",
        r"/(pause|resume|abort_requests|sleep|wake_up|reset_\w+|collective_rpc|release_kv_cache_memory|\w*weight\w*"
        r"|is_(sleeping|paused)|get_world_size|server_info)",
        needs_one_worker=True,
    ),
)
_DOCS = r"/(docs(/oauth2-redirect)?|redoc|openapi\.json|static/[\w.-]+)"
_PLAIN_PATH = re.compile(r"(/\w[\w.-]*)+", re.ASCII)  # nothing that a server could decode or resolve to another path


@dataclass(frozen=True)
class FrontEnd:
    """The part of it that the worker acts on. It is known even while the engine is not."""

    switches: tuple[Switch, ...] = ()
    has_middleware: bool = False
    has_plugins: bool = False
    root_path: str = ""
    keep_alive_s: float = 0
    allowed_origins: list[str] = field(default_factory=list)
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False

    def without_root(self, path: str) -> str:
        return path.removeprefix(self.root_path) if path.startswith(f"{self.root_path}/") else path

    def opens(self, path: str, *, over_http: bool) -> bool:
        """Says whether the operator has switched on this route, which is none of the usual ones."""
        if not _PLAIN_PATH.fullmatch(path):
            return False
        for switch in self.switches:
            if re.fullmatch(switch.routes, path) and (over_http or not switch.needs_one_worker):
                return True
        if not over_http or any(re.fullmatch(switch.routes, path) for switch in SWITCHES):
            return False
        return self.has_middleware or self.has_plugins or bool(re.fullmatch(_DOCS, path))  # those two may add routes


def read_front_end(env: Mapping[str, str]) -> FrontEnd:
    """A bad value counts as unset here. It is reported with the deployment's other problems."""
    keep_alive_s = 0.0
    with contextlib.suppress(ValueError):
        keep_alive_s = max(0, parse_float(env.get("SSE_KEEP_ALIVE_INTERVAL", "0")))
    return FrontEnd(
        switches=tuple(switch for switch in SWITCHES if is_on(env, switch.variable)),
        has_middleware=is_on(env, "MIDDLEWARE"),
        has_plugins=is_on(env, "VLLM_PLUGINS"),
        root_path=f"/{env.get('ROOT_PATH', '').strip('/')}".removesuffix("/"),
        keep_alive_s=keep_alive_s,
        allowed_origins=_listed(env.get("ALLOWED_ORIGINS", "[]")),
        allowed_methods=_listed(env.get("ALLOWED_METHODS", "*")),
        allowed_headers=_listed(env.get("ALLOWED_HEADERS", "*")),
        allow_credentials=is_on(env, "ALLOW_CREDENTIALS"),
    )


def is_on(env: Mapping[str, str], variable: str) -> bool:
    try:
        return parse_bool(env.get(variable, "false"))
    except ValueError:
        return env[variable] not in ("[]", "{}")


def _listed(text: str) -> list[str]:
    try:
        return parse_list(text)
    except ValueError:
        return []


def notes_on(env: Mapping[str, str], *, over_http: bool) -> Iterator[str]:
    """Names each setting that is given and does nothing."""
    for reason, variables in WITHOUT_EFFECT.items():
        yield from _ignoring(env, variables.split(), reason)
    if over_http:
        return
    yield from _ignoring(env, _ONLY_OVER_HTTP, "a queue's jobs come by way of RunPod, so it needs WORKER_MODE=http")
    for switch in SWITCHES:
        if switch.needs_one_worker and is_on(env, switch.variable):
            yield (
                f"The routes of {switch.variable} stay shut, as the next job of a queue may reach another worker. "
                "WORKER_MODE=http serves them."
            )


def _ignoring(env: Mapping[str, str], variables: Collection[str], reason: str) -> Iterator[str]:
    given = [variable for variable in variables if is_on(env, variable)]
    if given:
        yield f"Ignoring {', '.join(given)}: {reason}."
