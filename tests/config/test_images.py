import pytest

from vllm_worker import __version__
from vllm_worker.config import images


@pytest.mark.parametrize(
    ("tag", "image", "cuda"),
    [
        ("v0.3.0", images.DEFAULT, "13.0"),
        ("v0.3.0-cu129", images.DEFAULT, "12.9"),
        ("v0.3.0-vllm0.35", None, "13.2"),
        (f"v{__version__}", images.DEFAULT, "13.0"),
        (f"v{__version__}-vllm0.36", images.NEXT, "13.2"),
        ("v0.9.0-vllm0.360", None, "13.2"),
        ("latest", None, None),
    ],
)
def test_a_tag_gives_its_image_and_its_cuda(tag, image, cuda):
    reference = f"ghcr.io/owner/repo:{tag}"
    assert (images.named_by(reference), images.stated_cuda(reference)) == (image, cuda)
