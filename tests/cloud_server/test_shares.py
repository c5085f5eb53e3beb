from types import SimpleNamespace

import pytest

from cloud_server.shares import FairQueue, Room


class Job(SimpleNamespace):
    __eq__ = object.__eq__

    def batches_with(self, other):
        return True


def queue_of(senders):
    queue = FairQueue()
    for arrived, sender in enumerate(senders):
        queue.add(Job(sender=sender, arrived=arrived))
    return queue


def served(queue, count, cost_ms):
    order = ""
    for _ in range(count):
        queue.charge([job := queue.take()], cost_ms.get(job.sender, 1))
        order += job.sender
    return order


def test_a_newcomer_waits_for_no_backlog_and_time_is_shared_evenly():
    queue = queue_of("a" * 50)
    served(queue, 20, {})
    queue.add(Job(sender="b", arrived=99))
    assert served(queue, 3, {}) == "baa"
    assert served(queue_of("a" * 20 + "b" * 20), 20, {"a": 4}).count("a") == 4


def test_on_a_cpu_a_batch_takes_nothing_from_anothers_backlog():
    def companions(senders, is_costly):
        queue = queue_of(senders)
        return "".join(job.sender for job in queue.companions(queue.take(), is_costly))

    assert companions("baaac", is_costly=True) == "c"
    assert companions("baaac", is_costly=False) == "acaa"
    assert companions("aaa", is_costly=True) == "aa"


def test_one_who_fills_the_room_leaves_the_others_as_much_and_the_total_is_bounded():
    room = Room()

    def enter(sender):
        if fits := room.fits(sender, 1, 8):
            room.add(sender, 1)
        return fits

    assert sum(enter("hog") for _ in range(100)) == 8
    assert sum(enter(f"polite {index}") for index in range(100)) == 8
    room.add("hog", -1)
    assert not enter("hog") and enter("late")


def test_one_who_overflows_the_queue_rests_between_jobs_unless_it_is_alone():
    for senders, rests in (("aaa", False), ("aaab", True)):
        queue = queue_of(senders)
        queue.overflowed("a")
        served(queue, len(set(senders)), {"a": 60_000})
        assert bool(queue.ready_in_s()) == rests


def test_refusals_count_as_their_senders_time_but_never_starve_it(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    rests_s = []
    for refusals in (1, 100, 100_000):
        queue = queue_of("aaab")
        for _ in range(refusals):
            queue.overflowed("a")
        served(queue, 2, {"a": 20})
        rests_s.append(queue.ready_in_s())
    assert rests_s == pytest.approx([0.062, 0.26, 1.06])
