from tests.cuda.test_offers import *  # noqa: F403
