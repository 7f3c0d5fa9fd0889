"""The check of API_KEY in HTTP mode."""

import hmac
import os
from collections.abc import Mapping, Sequence

from vllm_worker.failures import Code, Failure

_OF_THIS_WORKER = os.urandom(16)  # so that nothing which vLLM logs or sends on can be tried against guesses of a key


def check_key(headers: Mapping[str, str], keys: Sequence[str]) -> None:
    """Raises Failure. With no keys, the server is open."""
    if keys and not headers_with_a_key(headers, keys):
        fix = "Send the endpoint's API_KEY as a bearer token or as x-api-key."
        raise Failure(Code.INVALID_REQUEST, "The API key is missing or wrong.", fix, http_status=401)


def headers_with_a_key(headers: Mapping[str, str], keys: Sequence[str]) -> list[str]:
    """Returns their names in lower case."""
    return [name for name, text in _offered(headers).items() if _is_among(text, keys)]


def tenant_of(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """Stands for the caller's key. With one key or none, callers cannot be told apart."""
    if len(set(keys)) < 2:
        return ""
    key = next(text for text in _offered(headers).values() if _is_among(text, keys))
    return hmac.new(_OF_THIS_WORKER, key.encode(errors="replace"), "sha256").hexdigest()


def _offered(headers: Mapping[str, str]) -> dict[str, str]:
    offered = {"x-api-key": headers.get("x-api-key", "")}
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offered["authorization"] = bearer.strip()
    return offered


def _is_among(text: str, keys: Sequence[str]) -> bool:
    offered = text.encode(errors="replace")
    return any(hmac.compare_digest(offered, key.encode(errors="replace")) for key in keys)
