import contextlib
import signal

import psutil
import pytest

from tests.cuda.test_worker import wait_for, wait_for_the_second_engine
from tests.image.conftest import OTHER_USER
from tests.support.endpoint import completion, deployed
from tests.support.processes import wait_until

pytestmark = pytest.mark.timeout(1200)


def first_process(endpoint):
    (found,) = wait_until(psutil.Process(endpoint.worker.process.pid).children)
    return found


def zombies(endpoint):
    found = []
    for process in endpoint.worker.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() == psutil.STATUS_ZOMBIE)
    return found


def test_it_starts_and_leaves_no_zombie_of_a_killed_fork_server_and_exits_on_sigterm(image, shared, on_gpu):
    with deployed(on_gpu, image.command(shared=shared)) as endpoint:
        wait_for(endpoint, "Ready after")
        assert "steps aside" not in endpoint.worker.log

        endpoint.worker.fork_server().kill()
        wait_for_the_second_engine(endpoint)
        wait_until(lambda: not zombies(endpoint), 10)

        first_process(endpoint).terminate()
        assert endpoint.worker.process.wait(60) == 0


def test_a_sigterm_before_the_workers_imports_are_done_is_not_lost(image, shared, on_gpu):
    with deployed(on_gpu, image.command(shared=shared)) as endpoint:
        first = first_process(endpoint)
        wait_until(first.children)
        first.terminate()
        assert endpoint.worker.process.wait(30) in (0, 128 + signal.SIGTERM)
        assert "Ready after" not in endpoint.worker.log


def test_with_a_read_only_root_a_job_names_what_must_be_writable(image, shared, on_gpu):
    with deployed(on_gpu, image.command(shared=shared, is_read_only=True)) as endpoint:
        failure = endpoint.failure(completion())
        assert "Traceback" not in endpoint.worker.log
    assert failure["code"] == "invalid_config"
    assert "/tmp and /root/.cache" in failure["message"]


def test_the_base_images_other_user_can_read_all_that_the_build_made_and_starts(image, shared, on_gpu):
    made = [path for name in ("opt", "app") for path in (image.root / name).rglob("*") if not path.is_symlink()]
    assert list(image.root.glob("opt/base/share/vllm-worker/kernels/*/*/*.cubin"))
    assert [path for path in made if not path.stat().st_mode & 0o004] == []

    with deployed(on_gpu | {"HOME": "/home/vllm"}, image.command(shared=shared, user=OTHER_USER)) as endpoint:
        wait_for(endpoint, "Ready after")
        assert endpoint.worker.engine_core().uids().real == int(OTHER_USER)
