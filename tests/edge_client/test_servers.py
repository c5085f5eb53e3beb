"""A client with two real servers. The model has random weights."""

import logging
import os
import socket
from contextlib import ExitStack

import numpy as np
import pytest

import cutline
from benchmarks.faults import FaultyLink
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from cutline.study.links import Scenario, through
from shared.options import LINKS
from tests import zoo
from tests.clips import pictures, write_clip

REMOTE = {"cut": "block", "codec": "raw", "device": "cpu"}


@pytest.fixture
def pair(tiny):
    with ServerProcess(tiny.folder) as first, ServerProcess(tiny.folder) as second:
        yield [first, second]


@pytest.fixture
def said(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("cutline"), "handlers", [handler])
    return lambda words: [line for line in lines if words in line]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def replicas(split):
    return split._client.controller.replicas


def is_up(replica):
    return replica.session.bundle and not replica.session.health.outage


def in_use(split):
    return split._session.remote.url


@pytest.mark.parametrize(
    "options", [REMOTE, {"device": "cpu", "max_memory_mb": 0.05}, REMOTE | {"model": zoo.tiny_model()}]
)
def test_killing_either_server_loses_no_call(pair, tiny, options):
    model = zoo.tiny_model()
    with (
        cutline.connect([one.url for one in pair], "tiny", fallback=False, **options) as split,
        ExitStack() as stack,
    ):
        for index in range(300):
            if index in (100, 200):
                zoo.eventually(lambda: split(zoo.image()) is not None and all(map(is_up, replicas(split))))
                (victim,) = (one for one in pair if one.url == in_use(split))
                victim.close()
            if index == 150:
                pair[pair.index(victim)] = stack.enter_context(ServerProcess(tiny.folder, port=victim.port))
            result = split.run(zoo.image(index))
            zoo.assert_same(result.output, model(zoo.image(index)).detach())
            assert not result.ran_locally


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_either_server_loses_no_frame(pair, tmp_path, victim):
    clip, found = write_clip(tmp_path / "clip.mp4", 120, g="50"), []
    with cutline.connect(
        [one.url for one in pair], "tiny", fallback=False, cut="input", codec="source"
    ) as split:
        for prediction in split.watch(clip):
            found.append(prediction)
            if prediction.index == 30:
                pair[victim].close()
        assert [one.index for one in found] == list(range(120))
        for prediction, picture in zip(found, pictures(clip), strict=True):
            np.testing.assert_allclose(prediction.result.output, split(split.preprocess(picture)), atol=1e-5)


def test_it_runs_locally_only_when_none_answers_and_says_so_once(pair, said):
    with (
        FaultyLink(pair[0].port) as first,
        FaultyLink(pair[1].port) as second,
        cutline.connect([first.url, second.url], "tiny", **REMOTE) as split,
    ):
        links = sorted((first, second), key=lambda link: link.url != in_use(split))
        assert links[0].url == in_use(split) and len({id(one.session.runner) for one in replicas(split)}) == 1
        links[0].mode = "black_hole"
        assert (
            not any(split.run(zoo.image()).ran_locally for _ in range(20))
            and len(said("Calls now go to")) == 1
        )
        links[1].mode = "cut_request"
        assert all(split.run(zoo.image()).fallback for _ in range(20))
        links[0].mode = "pass"
        zoo.eventually(lambda: not split.run(zoo.image()).ran_locally)
        assert not any(split.run(zoo.image()).ran_locally for _ in range(20))
    (local,), (back,) = said("answers by itself"), said("is back on")
    assert links[1].url in local and links[0].url in back


def test_the_nearer_server_is_used_and_calls_move_when_that_changes(pair, monkeypatch, said):
    monkeypatch.setattr("edge_client.adapt.controller.CONTACT_S", 0.2)
    far, near = (Scenario(name, LINKS[name]) for name in ("4g", "lan"))
    with (
        through(pair[0].url, far) as (first, one),
        through(pair[1].url, near) as (second, other),
        cutline.connect([first, second], "tiny", **REMOTE) as split,
    ):
        assert in_use(split) == second
        one.reshape(near), other.reshape(far)
        zoo.eventually(lambda: not split.run(zoo.image()).ran_locally and in_use(split) == first, 60)
        assert (
            not any(split.run(zoo.image()).ran_locally for _ in range(100))
            and len(said("Calls now go to")) == 1
        )


@pytest.mark.parametrize("model", [None, zoo.tiny_model()])
def test_a_server_that_starts_later_is_found(tiny, fresh_home, model):
    port = free_port()
    with (
        ServerProcess(tiny.folder) as present,
        cutline.connect([f"127.0.0.1:{port}", present.url], "tiny", model, fallback=False, **REMOTE) as split,
        ServerProcess(tiny.folder, port=port) as late,
    ):
        zoo.eventually(lambda: split(zoo.image()) is not None and is_up(replicas(split)[0]))
        present.close()
        assert not any(split.run(zoo.image()).ran_locally for _ in range(2)) and in_use(split) == late.url


def test_servers_with_different_versions_each_give_their_own_whole_answer(tiny, retrained):
    models = {tiny.fingerprint: zoo.tiny_model(), retrained.fingerprint: zoo.tiny_model(1)}
    with (
        ServerProcess(tiny.folder) as old,
        ServerProcess(retrained.folder) as new,
        cutline.connect([old.url, new.url], "tiny", fallback=False, **REMOTE) as split,
    ):
        for _ in range(2):
            result = split.run(zoo.image())
            zoo.assert_same(result.output, models.pop(result.version)(zoo.image()).detach())
            (old if result.version == tiny.fingerprint else new).close()


def test_a_server_whose_classes_differ_is_not_used(server, tiny, tmp_path, said):
    preprocess = tiny.manifest.preprocess.model_dump()
    other = cutline.prepare(
        zoo.tiny_model(1), (zoo.image(),), tmp_path / "tiny", preprocess=preprocess, labels=zoo.LABELS[::-1]
    )
    with (
        FaultyLink(server.port) as link,
        ServerProcess(other.folder) as odd,
        cutline.connect([link.url, odd.url], "tiny", **REMOTE) as split,
    ):
        link.mode = "cut_request"
        assert {split.run(zoo.image()).version for _ in range(5)} == {tiny.fingerprint}
        declined = split._client.versions[1]
        zoo.eventually(lambda: split(zoo.image()) is not None and len(said("is not used")) == 2)
        declined.fetch()
        assert "cannot stand in" in declined.replica.session.health.outage.why
    assert "cannot stand in" in said("is not used")[0]


def test_infer_takes_several_servers_and_one_wrong_token_is_not_hidden(cli, server, tiny):
    away = f"127.0.0.1:{free_port()}"
    ran = cli(
        "infer",
        PHOTO,
        "--server",
        away,
        "--server",
        server.url,
        "--model",
        "tiny",
        "--cut",
        "block",
        "--no-fallback",
    )
    assert "cut block" in ran.stdout and "is not used for now" in ran.stderr
    with ServerProcess(tiny.folder, env=os.environ | {"CUTLINE_TOKEN": "x"}) as locked:
        for urls, cause in (([away, locked.url], "needs a token"), ([], "1 to 16")):
            with pytest.raises(cutline.CutlineError, match=cause):
                cutline.connect(urls, "tiny")
