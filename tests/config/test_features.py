from dataclasses import replace

import pytest

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.features import FEATURES
from vllm_worker.config.schema import shipped_schema
from vllm_worker.failures import Failure


def features(**env):
    return read_deployment({"MODEL_NAME": "org/model"} | env, shipped_schema()).settings.features


def without(*names):
    return tuple(name for name in FEATURES if name not in names)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("", FEATURES),
        (" All ", FEATURES),
        ("none", ()),
        ('"None"', ()),
        ("false", ()),
        ("Resume, fork,", ("fork", "resume")),
        ('["cuda-start"]', ("cuda_start",)),
        ("-fork", without("fork")),
        ("all, - fork -resume", without("fork", "resume")),
    ],
)
def test_features_as_people_type_them(typed, expected):
    assert features(ENGINE_FEATURES=typed) == expected


def test_the_older_way_to_do_without_the_fork_and_the_flag():
    assert features(ENGINE_START_METHOD="spawn") == without("fork")
    assert features(VLLM_EXTRA_ARGS="--engine-features none") == ()


@pytest.mark.parametrize(("typed", "said"), [("resum", "did you mean resume"), ("none,fork", "all, none, or names")])
def test_a_name_that_is_no_feature_is_refused(typed, said):
    with pytest.raises(Failure, match=said):
        features(ENGINE_FEATURES=typed)


@pytest.mark.parametrize(
    ("version", "is_new"),
    [
        ("0.32.0", False),
        ("0.32.1.dev7+g12ab", False),
        ("0.35.0rc1", True),
        ("1.0", True),
        ("dev", True),
        ("0.1.dev123", True),
    ],
)
def test_a_build_from_source_counts_as_the_newest_vllm(version, is_new):
    assert replace(shipped_schema(), version=version).sizes_cache_after_warmup == is_new
