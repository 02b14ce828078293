import pytest

from opkernels._backends.cpu import target


@pytest.fixture
def with_features(monkeypatch):
    """Gives the CPU other features than its own, until the test ends."""
    real = target.traits

    def change(add=(), remove=()):
        def traits(threads):
            return real(threads)._replace(features=real(threads).features - {*remove} | {*add})

        monkeypatch.setattr(target, "traits", traits)

    return change


@pytest.fixture
def emulated(with_features):
    """Processors with the unit are Intel's, so AMD's dot product must not compete with it."""
    with_features(add=[target.EMULATED_AMX], remove=["sse4a"])


@pytest.fixture
def hardware():
    if target.traits(1).matrix_unit != "AMX":
        pytest.skip("needs a processor with AMX")


@pytest.fixture(params=["emulated", "hardware"])
def unit(request):
    request.getfixturevalue(request.param)
