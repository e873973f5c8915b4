"""What a capture that runs out of memory teaches."""

from leanstep.control.lessons import Lessons
from leanstep.core.faults import Failure
from leanstep.core.reasons import Code


def test_graphs_get_more_room_twice_and_then_the_room_goes_to_the_plan_without_them():
    lessons, failure, seen = (
        Lessons("no", None),
        Failure("cuda_graphs", "memory ran out", code=Code.LARGER),
        [],
    )
    for _ in range(3):
        lessons.needed_more(failure, lessons.tightened or 1000)
        seen.append((lessons.tightened, "cuda_graphs" in lessons.excluded))
    assert seen == [(950, False), (902, False), (None, True)]
