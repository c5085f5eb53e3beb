import logging

import pytest

from benchmarks.faults import FaultyLink


@pytest.fixture
def link(server):
    with FaultyLink(server.port) as faulty:
        yield faulty


@pytest.fixture
def warnings():
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("cutline").addHandler(handler)
    yield said
    logging.getLogger("cutline").removeHandler(handler)
