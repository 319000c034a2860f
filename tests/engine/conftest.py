import pytest

from pflash import _native


@pytest.fixture
def passes(monkeypatch):
    """The phase and the number of sequences of every pass."""
    seen, make = [], _native.Pass
    monkeypatch.setattr(_native, "Pass", lambda *given: seen.append((given[2].name, len(given[1]))) or make(*given))
    return seen
