from tests.model.conftest import cache, find  # noqa: F401
