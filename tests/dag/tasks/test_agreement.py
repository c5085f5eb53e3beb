import numpy as np
import pytest

from dag.tasks.agreement import count_sure_boxes, margin_errors
from dag.tasks.detections import Detections


def found(*boxes):
    """Each is its left edge, its score and its class."""
    lefts, scores, classes = np.reshape(boxes, (-1, 3)).T
    return Detections(np.stack([lefts, 0 * lefts, lefts + 10, 0 * lefts + 10], 1), scores, classes, False)


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ([(0, 0.51, 1)], [], (0, 0)),
        ([(0, 0.95, 1)], [(3, 0.55, 1)], (1, 1)),
        ([(0, 0.95, 1)], [(0, 0.45, 1)], (0, 1)),
        ([(0, 0.95, 1)], [(4, 0.95, 1)], (0, 2)),
        ([(0, 0.95, 1)], [(0, 0.95, 2)], (0, 2)),
        ([(0, 0.95, 1), (1, 0.92, 1)], [(0, 0.95, 1)], (2, 3)),
        ([], [(0, 0.95, 1)], (0, 1)),
    ],
)
def test_only_sure_boxes_count_and_both_ways(first, second, counts):
    assert count_sure_boxes(found(*first), found(*second), 0.9) == counts


def test_a_class_that_leaps_from_behind_is_a_large_error():
    exact = np.array([[5.0, 4, 0], [5, 4, 0]])
    assert margin_errors(exact, np.array([[5.0, 4.5, 1], [5, 4, 9]])).tolist() == [0.5, 9]
