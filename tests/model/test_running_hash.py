import hashlib

import psutil
import pytest

from vllm_worker.model import cache
from vllm_worker.model.download import RunningHashes

WHOLE = hashlib.sha256(b"first second").hexdigest()


@pytest.fixture
def partial(tmp_path):
    (tmp_path / "blobs").mkdir()
    (path := tmp_path / "blobs/name.1234.incomplete").write_bytes(b"first")
    return path


def test_a_file_is_hashed_as_it_grows_and_through_its_rename(tmp_path, partial):
    hashes = RunningHashes()
    hashes.catch_up(tmp_path)
    partial.write_bytes(b"XXXXX second")  # so the hash shows that the beginning is not read again
    assert hashes.finish(partial.rename(tmp_path / "blobs/name")) == WHOLE


def test_a_file_that_began_again_is_hashed_afresh(tmp_path, partial):
    partial.write_bytes(b"wrong")
    hashes = RunningHashes()
    hashes.catch_up(tmp_path)
    partial.write_bytes(b"first second")
    assert cache.has_right_bytes(partial, WHOLE, hashes.finish(partial))


def test_a_deleted_file_is_let_go(tmp_path, partial):
    hashes, open_before = RunningHashes(), psutil.Process().num_fds()
    hashes.catch_up(tmp_path)
    partial.unlink()
    hashes.catch_up(tmp_path)
    assert psutil.Process().num_fds() <= open_before
