import subprocess
import sys

import pytest

from tests.support.processes import wait_until
from vllm_worker.engine import stall
from vllm_worker.engine.stall import Activity, Counters, Limits, Silence, counters_of
from vllm_worker.units import MIB


@pytest.mark.parametrize(
    ("each_second", "forked", "stalls_after_s"),
    [
        (Counters(), True, 45),
        (Counters(), False, 180),
        (Counters(cpu_s=2), True, 300),  # a kernel is compiled in the process, or ranks spin
        (Counters(waits_for_disk=True), True, 300),
        (Counters(read_bytes=5 * MIB), True, None),
        (Counters(resident_bytes=5 * MIB), True, None),
        (Counters(helper_cpu_s=1), True, None),
    ],
)
def test_a_silent_start(each_second, forked, stalls_after_s):
    silence, seconds, activity = Silence(), 0, Activity.between(Counters(), each_second, 1)
    while seconds < 5000 and not stall.start_has_stalled(silence, Limits.of(180, is_stated=False), forked=forked):
        silence, seconds = stall.while_starting(silence, 1, activity), seconds + 1
    assert seconds == (stalls_after_s or 5000)


@pytest.mark.parametrize(
    ("activity", "on_cpu", "counted_s"),
    [
        (Activity(), True, 10),
        (Activity(computes=True), False, 4),
        (Activity(computes=True), True, 1),
        (Activity(compiles=True), False, 1),
    ],
)
def test_a_silent_step(activity, on_cpu, counted_s):
    assert stall.while_serving(0, 10, activity, Limits.of(120, is_stated=False), on_cpu=on_cpu) == counted_s


def test_reading_and_a_helpers_work_are_seen():
    code = "f = open('/dev/zero', 'rb')\nwhile f.read(2**20): pass"
    with subprocess.Popen([sys.executable, "-c", code]) as helper:
        try:
            wait_until(lambda: (usage := counters_of(helper.pid)).read_bytes > 100 * MIB and usage.helper_cpu_s > 0)
        finally:
            helper.kill()
