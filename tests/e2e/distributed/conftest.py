import pytest

from tests.e2e.distributed.crew import Crew


@pytest.fixture(scope="session")
def crews(tmp_path_factory):
    running = {}

    def crew(count):
        if count in running and not running[count].is_sound:
            running.pop(count).stop()
        if count not in running:
            running[count] = Crew(count, tmp_path_factory.mktemp("crew"))
        return running[count]

    yield crew
    for found in running.values():
        found.stop()


@pytest.fixture
def two(crews):
    return crews(2)
