"""What the ROS 2 bridge makes of messages, without ROS."""

from itertools import accumulate

import pytest

from gotl.bridges.ros2_values import Rhythm, Tree


def promises(gaps_s):
    rhythm = Rhythm()
    return [rhythm.next_within_s(time_s) for time_s in accumulate([0, *gaps_s])]


@pytest.mark.parametrize(
    ("gaps_s", "within_s"),
    [
        ([], 0),
        ([0.01] * 3, 0),
        ([0.01, 0.2, 0.001, 0.03], 0.5),
        ([10] * 4, 20),
        ([12, 40, 7, 90, 33, 20], 0),
        ([0.1] * 9 + [60], 0),
    ],
)
def test_only_a_clock_has_a_rhythm(gaps_s, within_s):
    assert promises(gaps_s)[-1] == within_s


def test_jitter_and_a_lost_message_cause_no_send():
    assert set(promises([1] * 4 + [0.98, 1.03, 2, 1, 0.9, 1.1] * 9)[4:]) == {2}


@pytest.mark.parametrize(("is_static", "kept"), [(True, ["arm", "base"]), (False, ["arm"])])
def test_a_frame_that_is_no_longer_published_leaves_the_tree_unless_it_is_static(is_static, kept):
    tree, base, arm = Tree(is_static), {"child_frame_id": "base"}, {"child_frame_id": "arm"}
    tree.add({"transforms": [base]}, 0)
    assert tree.add({"transforms": [base, arm]}, 1) == [arm]
    tree.add({"transforms": [arm]}, 12)
    assert [each["child_frame_id"] for each in tree.value()["transforms"]] == kept
