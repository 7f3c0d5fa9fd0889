"""The check of API_KEY in HTTP mode."""

import hmac
from collections.abc import Mapping, Sequence

from vllm_worker.failures import Code, Failure


def check_key(headers: Mapping[str, str], keys: Sequence[str]) -> None:
    """Raises Failure. With no keys, the server is open."""
    if keys and not headers_with_a_key(headers, keys):
        fix = "Send the endpoint's API_KEY as a bearer token or as x-api-key."
        raise Failure(Code.INVALID_REQUEST, "The API key is missing or wrong.", fix, http_status=401)


def headers_with_a_key(headers: Mapping[str, str], keys: Sequence[str]) -> list[str]:
    """Returns their names in lower case."""
    offered = {"x-api-key": headers.get("x-api-key", "")}
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offered["authorization"] = bearer.strip()
    return [name for name, text in offered.items() if _is_among(text, keys)]


def _is_among(text: str, keys: Sequence[str]) -> bool:
    offered = text.encode(errors="replace")
    return any(hmac.compare_digest(offered, key.encode(errors="replace")) for key in keys)
