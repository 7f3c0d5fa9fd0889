import errno
import tempfile

import pytest

from vllm_worker.failures import Failure
from vllm_worker.startup import writable


def refusing(monkeypatch, number):
    def refuse(**_):
        raise OSError(number, "refused")

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)


def test_a_read_only_root_is_named_with_what_must_be_writable(monkeypatch):
    refusing(monkeypatch, errno.EROFS)
    with pytest.raises(Failure, match=r"cannot write to /tmp and .*--tmpfs.*HOME"):
        writable.check()


def test_a_full_disk_is_no_fault_of_the_settings(monkeypatch):
    refusing(monkeypatch, errno.ENOSPC)
    assert writable.check() is None
