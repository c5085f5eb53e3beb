"""The versions that `make` installs."""

import re
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.manual import ROOT

MACHINES = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]


def pin_lines():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def needs(extra, machine):
    for need in map(Requirement, requires("cutline")):
        if not need.marker or need.marker.evaluate({"extra": extra, **machine}):
            if need.name != "cutline":
                yield need
            else:
                for other in need.extras:
                    yield from needs(other, machine)


def test_the_pins_are_names_and_versions_and_no_addresses():
    assert [line for line in pin_lines() if not re.fullmatch(r"[\w-]+==[\w.]+( ; [^/\\@]+)?", line)] == []


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize(("platform", "processor"), MACHINES)
def test_every_library_has_one_pin_that_the_project_allows(python, platform, processor):
    machine = {
        "python_version": python,
        "python_full_version": f"{python}.5",
        "sys_platform": platform,
        "platform_machine": processor,
    }
    pins = [pin for pin in map(Requirement, pin_lines()) if not pin.marker or pin.marker.evaluate(machine)]
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    assert len(versions) == len(pins)
    for need in needs("dev", machine):
        version = versions.get(canonicalize_name(need.name))
        assert version and version in need.specifier, f"{need} is pinned to {version}. Run `make pins`."
