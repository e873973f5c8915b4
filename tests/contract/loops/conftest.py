import os

import pytest

from leanstep.attachment import loop

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def detached():
    yield
    for left in list(loop._LOOPS):
        left.close()
