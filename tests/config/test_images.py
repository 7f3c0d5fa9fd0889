import pytest

from vllm_worker import __version__
from vllm_worker.config import images
from vllm_worker.cost.planned_model import cuda_for

# A line is added with each release, and none is ever changed.
RELEASED_TAGS = [
    ("v0.3.0", "0.32.0", "13.0"),
    ("v0.3.0-cu129", "0.32.0", "12.9"),
    ("v0.3.0-vllm0.35", "0.35.0", "13.2"),
    ("v0.4.0", "0.32.0", "13.0"),
    ("v0.4.0-vllm0.36", "0.36.0", "13.2"),
]


@pytest.mark.parametrize(("tag", "vllm", "cuda"), RELEASED_TAGS)
def test_a_released_tag_keeps_its_vllm_and_its_cuda(tag, vllm, cuda):
    reference = f"ghcr.io/owner/repo:{tag}"
    assert (images.named_by(reference).vllm, cuda_for(reference)) == (vllm, cuda)


def test_this_releases_tags_are_listed():
    assert {f"v{__version__}", f"v{__version__}{images.NEXT.tag_suffix}"} <= {tag for tag, _, _ in RELEASED_TAGS}


@pytest.mark.parametrize("tag", ["latest", "v0.9.0-vllm0.99"])
def test_another_tag_may_have_any_vllm(tag):
    assert images.named_by(f"ghcr.io/owner/repo:{tag}") is None
