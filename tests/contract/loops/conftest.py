import pytest

from leanstep.attachment import loop


@pytest.fixture(autouse=True)
def detached():
    yield
    for left in list(loop._LOOPS):
        left.close()
