"""Who can reach a worker. Where nothing else checks its callers, it is closed until a setting opens it."""

import ipaddress
from collections.abc import Mapping

from vllm_worker.config.secrets import REFERENCE
from vllm_worker.config.settings import Settings
from vllm_worker.failures import Failure, Problem, invalid_config, since_0_5


def is_serverless(env: Mapping[str, str]) -> bool:
    """RunPod gives every worker a Pod's id, and a serverless one its endpoint's too."""
    return "RUNPOD_ENDPOINT_ID" in env or "RUNPOD_WEBHOOK_GET_JOB" in env


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def why_closed(settings: Settings, env: Mapping[str, str]) -> Failure | None:
    """Returns what every caller is told, if HTTP mode would serve strangers that nobody has asked it to."""
    unresolved = unresolved_secrets({"API_KEY": env.get("API_KEY", "")})
    if unresolved:
        return invalid_config(unresolved)
    is_guarded = settings.api_keys or is_serverless(env) or is_loopback(settings.http_host)
    if settings.worker_mode != "http" or is_guarded or settings.allow_no_api_key:
        return None
    message = f"The worker listens on {settings.http_host} and has no API_KEY, so anyone could use it."
    fix = "Set API_KEY to a key that callers must send, or set ALLOW_NO_API_KEY=true if something else guards it."
    return invalid_config([Problem("API_KEY", message, since_0_5(fix))])


def unresolved_secrets(env: Mapping[str, str]) -> list[Problem]:
    """RunPod leaves a reference as it is if it has no secret of that name."""
    problems = []
    for name, text in env.items():
        for secret in REFERENCE.findall(text)[:1]:
            message = f"{name} refers to the secret {secret}, which RunPod has not filled in."
            problems.append(
                Problem(name, message, f"Make that secret in RunPod's console, or correct its name in {name}.")
            )
    return problems
