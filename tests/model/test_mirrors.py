"""Mirrors, proxies and clones, which differ from the Hub in small ways."""

import hashlib
import http.server
import ssl
import subprocess
import threading

import pytest
from huggingface_hub import constants, hf_api

from tests.model.test_hub import failure_of
from tests.support.hub import Repo
from tests.support.models import repo_files, write_files
from vllm_worker.model import cache

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 11422654\n"


@pytest.fixture
def mirror_with_its_own_authority(tmp_path):
    key = tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mirror".split()  # noqa: SIM905
    subprocess.run([*command, "-keyout", key, "-out", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_untrusted_certificate_is_no_outage(find, monkeypatch, mirror_with_its_own_authority):
    monkeypatch.setattr(constants, "ENDPOINT", mirror_with_its_own_authority)
    monkeypatch.setattr(hf_api.api, "endpoint", mirror_with_its_own_authority)
    assert "SSL_CERT_FILE" in failure_of(find).fix


def test_a_proxys_refusal_is_not_taken_for_a_gate(hub, find):
    hub.repos["org/model"] = Repo(repo_files())
    hub.statuses = [403] * 10
    failure = failure_of(find)
    assert failure.code == "download_failed"
    assert "HTTPS_PROXY" in failure.fix


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_git_lfs_pointer_is_named(find, tmp_path, name):
    write_files(tmp_path, repo_files() | {name: POINTER})
    failure = failure_of(find, MODEL_NAME=str(tmp_path))
    assert name in failure.message
    assert "git lfs pull" in failure.fix


@pytest.mark.parametrize(
    ("algorithm", "header"), [("sha1", b"blob 2\0"), ("sha256", b"blob 2\0"), ("sha256", b"")], ids=str
)
def test_a_file_is_checked_by_any_id_that_git_gives_it(tmp_path, algorithm, header):
    listed = hashlib.new(algorithm, header + b"{}").hexdigest()
    write_files(tmp_path, {"right": b"{}", "wrong": b"[]"})
    assert cache.has_right_bytes(tmp_path / "right", listed)
    assert not cache.has_right_bytes(tmp_path / "wrong", listed)
