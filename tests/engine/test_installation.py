import json
import os

import pytest

from vllm_worker import __version__
from vllm_worker.engine.installation import Installation


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """The installed engine's schema, for an environment of one package."""
    dump = json.loads((Installation.find(os.environ).home / f"schema-{__version__}.json").read_text())
    dump |= {"package_folders": [str(tmp_path)], "packages": ["transformers-5.0.dist-info"]}
    (tmp_path / "transformers-5.0.dist-info").mkdir()
    engine = Installation(tmp_path / "bin/python")
    engine.home.mkdir(parents=True)
    (engine.home / f"schema-{__version__}.json").write_text(json.dumps(dump))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert engine.stored_schema()
    return engine


def test_a_schema_is_not_used_once_a_package_has_changed(engine, tmp_path):
    (tmp_path / "transformers-5.0.dist-info").rename(tmp_path / "transformers-5.1.dist-info")
    assert (engine.stored_schema(), engine.is_described) == (None, False)


def test_an_engine_that_an_earlier_release_installed_is_described_anew(tmp_path, monkeypatch, schema):
    installed = Installation.find(os.environ)
    engine = Installation(tmp_path / "bin/python")
    engine.python.parent.mkdir()
    engine.python.write_text(f'#!/bin/sh\nexec {installed.python} "$@"\n')
    engine.python.chmod(0o755)
    engine.home.mkdir(parents=True)
    (engine.home / "schema-0.2.0.json").write_text('{"version": "0.32.0", "version_file": null}')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert engine.stored_schema() is None
    assert engine.describe() == engine.stored_schema() == schema
