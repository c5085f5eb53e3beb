from pathlib import Path, PureWindowsPath

import pytest

from shared.errors import BadInput
from shared.media.addresses import address_in, name_of, with_password_encoded

ADDRESS = "rtsp://ann:s3cret@cam.local:554/door?key=s3cret"


@pytest.mark.parametrize(
    "given",
    [
        ADDRESS,
        f" {ADDRESS}\n",
        f'"{ADDRESS}"',
        f" '{ADDRESS}'",
        f"\u201c{ADDRESS}\u201d",
        ADDRESS.replace("rtsp", "RTSP"),
        Path(ADDRESS),
        Path(f'"{ADDRESS}"').absolute(),
        PureWindowsPath(ADDRESS),
    ],
)
def test_an_address_is_found_however_it_was_pasted(given):
    assert address_in(given) == ADDRESS and name_of(given) == "rtsp://cam.local:554"


@pytest.mark.parametrize("given", ["clips/a@2x.mp4", r"C:\clips\a@2x.mp4", "12:30.mp4", "/dev/video0"])
def test_a_file_keeps_its_name(given):
    assert address_in(given) is None and name_of(given) == given


@pytest.mark.parametrize("start", ["", "//", "rtsp//", "rtsp:", "url=rtsp://"])
def test_a_mistyped_address_loses_its_password_too(start):
    assert "s3cret" not in name_of(f"{start}ann:s3cret@cam.local/door")


@pytest.mark.parametrize(
    ("typed", "opened"),
    [
        ("ann:a#b@cam/door", "ann:a%23b@cam/door"),
        ("ann:12#b@cam/door", "ann:12%23b@cam/door"),
        ("ann:a/b?c@10.0.0.2:554/door?x=1", "ann:a%2Fb%3Fc@10.0.0.2:554/door?x=1"),
        ("ann:p@ss#1@cam/door", "ann:p%40ss%231@cam/door"),
        ("ann:a%23b@cam/door", "ann:a%23b@cam/door"),
        ("cam.local:8080/a@2x.mp4", "cam.local:8080/a@2x.mp4"),
        ("ann:pw@10.0.0.2/door?user=a@b.c", "ann:pw@10.0.0.2/door?user=a@b.c"),
        ("[::1]:554/a@b", "[::1]:554/a@b"),
    ],
)
def test_a_password_may_hold_what_would_end_the_host(typed, opened):
    assert with_password_encoded(f"rtsp://{typed}") == f"rtsp://{opened}"


def test_a_password_that_could_be_a_port_is_refused_without_being_shown():
    with pytest.raises(BadInput, match="where the password ends") as raised:
        with_password_encoded("rtsp://ann:1234/56@cam/door")
    assert "1234" not in str(raised.value)
