import math

from vllm_worker.engine.countdown import Countdown


def test_the_time_left_follows_from_the_pace_since_the_first_output():
    countdown = Countdown(10)
    assert countdown.seconds_left(1, 100) == math.inf
    assert countdown.seconds_left(1, 102) == 16
    assert countdown.seconds_left(3, 104) == 5  # several at once, as with a draft model
