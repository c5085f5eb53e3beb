"""What the machine allows: its disk, its memory, its CPU quota and its allocator."""

import errno
import os
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

import cutline
from cutline.server_process import ServerProcess
from dag.devices import cpu_quotas
from shared.errors import BadInput, shortage
from shared.machine import write_atomically


def test_writing_over_a_file_keeps_its_mode_and_a_link_to_it(tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    write_atomically(link, b"new")
    assert link.is_symlink() and real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"rows")
        assert reader.read() == b"rows" and pipe.is_fifo()


@pytest.mark.parametrize(
    ("number", "words"), [(errno.ENOSPC, "no space"), (errno.EDQUOT, "quota"), (errno.EROFS, "read-only")]
)
def test_a_disk_that_takes_no_more_is_named_through_torch_save(number, words):
    class Disk:
        room = 1000

        def write(self, data):
            self.room -= len(data)
            if self.room < 0:
                raise OSError(number, os.strerror(number))

        def flush(self): ...

    with pytest.raises((RuntimeError, OSError)) as failure:
        torch.save(torch.ones(1000), Disk())
    found = shortage(failure.value)
    assert found.code == "no_storage" and words in str(found)


def test_other_errors_are_no_shortage():
    for error in (
        PermissionError(errno.EACCES, "denied"),
        RuntimeError("shapes"),
        BadInput("out of memory.jpg"),
    ):
        assert shortage(error) is None


class Greedy(nn.Module):
    """Its memory grows with the fourth power of its input's length."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(1, 2)

    def forward(self, x):
        grid = (x.view(-1, 1, 1, 1) + x.view(1, -1, 1, 1).cos()) + (x.view(1, 1, -1, 1) * x.view(1, 1, 1, -1))
        return self.last(grid.mean().view(1, 1))


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    model = Greedy()
    bundle = cutline.prepare(model, (torch.rand(5),), tmp_path_factory.mktemp("greedy") / "greedy")
    with ServerProcess(bundle.folder, "--device", "cpu") as server:
        yield server.url, model


@pytest.mark.parametrize("engine", ["onnx", "hooks"])
def test_a_device_out_of_memory_says_so_and_goes_on(greedy, engine):
    url, model = greedy
    with cutline.connect(url, "greedy", model, engine=engine, cut="output", device="cpu") as split:
        with pytest.raises(cutline.CutlineError, match="This machine ran out of memory") as failure:
            split(torch.rand(4000))  # a petabyte, which is more than a process can address
        assert failure.value.code == "out_of_memory" and split(torch.rand(3)).shape == (1, 2)


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "cores"),
    [
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "150000 100000"}, [2]),
        ("0::/a/b", "/", "cgroup2 none rw", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, [3]),
        ("3:cpu,cpuacct:/docker/1", "/docker/1", "cgroup none rw,cpu,cpuacct", {"": 50000}, [1]),
        (
            "4:cpuset:/c\n3:cpu:/a/b",
            "/",
            "cgroup none rw,cpu",
            {"a/b": 800000, "a": 200000, "": -1, "c": 1},
            [8, 2],
        ),
        ("3:cpu:/", "/", "cgroup none rw,cpu", {"": -1}, []),
    ],
    ids=["v2", "v2 nested", "v1 container", "v1 nested", "none"],
)
def test_cpu_quotas_of_a_group_and_those_above_it(tmp_path, group, root, kind, files, cores):
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 sda rw\n2 1 0:3 {root} {tmp_path}/fs rw shared:1 - {kind}\n"
    )
    for name, value in files.items():
        v1 = {f"./{name}/cpu.cfs_quota_us": value, f"./{name}/cpu.cfs_period_us": 100000}
        for file, text in (v1 if isinstance(value, int) else {name: value}).items():
            write_atomically(tmp_path / "fs" / file, f"{text}\n".encode())
    assert list(cpu_quotas(tmp_path)) == cores


_ALLOCATING = """
import ctypes, sys
from shared import heap

if sys.argv[1] == "command":
    from cutline.cli import main
    sys.argv[1] = "--version"
    try:
        main()
    except SystemExit:
        pass
with heap.returning_large_blocks():
    pass
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
size = ctypes.c_size_t.from_address(libc.malloc(2**24) - ctypes.sizeof(ctypes.c_size_t))
print("mapped" if size.value & 2 else "heap")
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize(("user", "place"), [("library", "mapped"), ("command", "heap")])
def test_only_a_command_changes_the_allocators_settings(user, place):
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", _ALLOCATING, user], env=env, text=True)
    assert printed.split()[-1] == place


@pytest.mark.parametrize("first", ["dag.engines.onnxruntime.session", "cutline"])
def test_onnx_runtime_keeps_no_telemetry(tmp_path, first):
    """With it on, ONNX Runtime stores a device id and a queue of events in the user's cache."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI"))}
    program = f"import {first}, os, onnxruntime; onnxruntime.get_device(); print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=env | {"HOME": str(tmp_path)}) == b"1\n"
    )
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
