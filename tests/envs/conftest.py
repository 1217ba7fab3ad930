import pytest

from tests.helpers.exports import keep_in_memory


@pytest.fixture(autouse=True)
def quick_exports(monkeypatch):
    keep_in_memory(monkeypatch)
