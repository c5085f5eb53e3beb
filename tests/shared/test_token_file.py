"""Where the file of tokens is kept, and which files are refused."""

import json

import pytest

from shared.errors import BadInput
from shared.tokens import add_token, digest, read_tokens, revoke_token, tokens_path

GATE, SHED = digest(b"cutline_gate"), digest(b"cutline_shed")
# As version 0.2 wrote it.
STORED = json.dumps(
    {
        "format_version": 1,
        "devices": [
            {"name": "gate", "sha256": GATE, "models": ["detr"], "added": "2026-12-01T09:30:00+00:00"},
            {"name": "shed", "sha256": SHED, "models": None, "added": "2026-12-01T09:31:00+00:00"},
        ],
    },
    indent=2,
)


def devices():
    return {one.name: (one.sha256, one.models) for one in read_tokens(tokens_path()).devices}


@pytest.fixture
def cached(default_home):
    path = default_home / ".cache" / "cutline" / "tokens.json"
    path.parent.mkdir(parents=True)
    path.write_text(STORED)
    return path


def test_tokens_in_the_cache_are_moved_whole_and_an_old_copy_revives_none(cached, default_home, capsys):
    cached.chmod(0o600)
    mode = cached.stat().st_mode
    assert devices() == {"gate": (GATE, ["detr"]), "shed": (SHED, None)}
    assert tokens_path() == default_home / ".local" / "state" / "cutline" / "tokens.json"
    assert (tokens_path().read_text(), tokens_path().stat().st_mode, cached.exists()) == (STORED, mode, False)
    revoke_token("shed")
    cached.write_text(STORED)
    assert list(devices()) == ["gate"] and f"{cached} is ignored" in capsys.readouterr().err


def test_a_link_in_the_cache_still_leads_to_its_file(cached, default_home):
    managed = cached.rename(default_home / "managed.json")
    cached.symlink_to("../../managed.json")
    assert tokens_path() != cached and tokens_path().samefile(managed)
    managed.unlink()
    with pytest.raises(BadInput, match="No such file"):
        devices()


def test_tokens_that_cannot_be_moved_are_used_where_they_are(cached, default_home, capsys):
    (default_home / ".local").write_text("not a folder")
    assert list(devices()) == ["gate", "shed"] and "Cannot move" in capsys.readouterr().err


def test_a_named_home_keeps_its_own_tokens(cached, fresh_home):
    add_token("porch")
    assert tokens_path() == fresh_home / "tokens.json" and list(devices()) == ["porch"]
    assert cached.read_text() == STORED


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ('"models": [', '"model": [', r"devices\.0\.model: Extra"),
        ('"models": [', '"Models": [', r"devices\.0\.Models"),
        ('"models": null,', "", r"devices\.1\.models: Field required"),
        ('"name": "gate",', '"name": "gate", "expires": "2027",', r"devices\.0\.expires"),
        ('"devices"', '"device"', "device: Extra"),
        ("],", '], "models": null,', "'models' is given 2 times"),
        (SHED, GATE, f"{GATE}' is given 2 times"),
        (SHED, SHED[:-1], r"devices\.1\.sha256"),
        ('"shed",', '"shed"', "line 14"),
        (STORED, "", "line 1"),
    ],
    ids=lambda text: text[:16],
)
def test_a_file_that_is_not_wholly_understood_is_refused_and_left_alone(cached, right, wrong, named):
    cached.write_text(spoilt := STORED.replace(right, wrong))
    with pytest.raises(BadInput, match=named) as refusal:
        add_token("porch")
    assert str(tokens_path()) in str(refusal.value) and tokens_path().read_text() == spoilt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_read(cached, encoding):
    cached.write_text(STORED.replace(GATE, GATE.upper()), encoding, newline="\r\n")
    assert devices() == {"gate": (GATE, ["detr"]), "shed": (SHED, None)}
