"""Ray runs only in a network namespace with loopback alone, since its processes may look for a cloud."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

import pytest

from cutline.ray_serve import gpu_share
from tests.manual import ROOT

_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SERVING = """
import json, os, subprocess, sys, httpx, psutil

command = [sys.executable, "-m", "cutline.ray_serve", sys.argv[1], "--replicas=1"]
launcher = subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True)
try:
    assert any(print(line, file=sys.stderr) or line.startswith("Serving at") for line in launcher.stderr)
    ports = [one for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN]
    store = next(one for one in ports if psutil.Process(one.pid).name() == "gcs_server")

    def free_gpus(**env):
        join = f"import ray; ray.init('127.0.0.1:{store.laddr.port}'); print(ray.available_resources()['GPU'])"
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} | env
        done = subprocess.run([sys.executable, "-c", join], env=env, capture_output=True, text=True)
        return done.stderr if done.returncode else float(done.stdout.split()[-1])

    found = {
        "hosts": [one.laddr.ip for one in ports],
        "ready": httpx.get("http://127.0.0.1:8000/v2/models/tiny/ready", trust_env=False).is_success,
        "stranger": free_gpus(RAY_AUTH_MODE="disabled"),
        "owner": free_gpus(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=psutil.Process(store.pid).environ()["RAY_AUTH_TOKEN"]),
        "folder": psutil.Process(store.pid).open_files()[0].path.partition("/ray/")[0],
    }
    found["mode"] = os.stat(found["folder"]).st_mode & 0o777
finally:
    launcher.terminate()
    launcher.communicate()
print(json.dumps(found | {"status": launcher.returncode}))
"""


@pytest.mark.parametrize(
    ("replicas", "gpus"), [(1, 1), (2, 1), (3, 1), (6, 1), (2, 2), (3, 2), (2, 8), (7, 3)]
)
def test_by_default_the_replicas_all_fit_and_spread_over_the_gpus(replicas, gpus):
    share = gpu_share("auto", replicas, gpus)
    on_each = int(1 / share)
    assert 0 < share <= 1 and (on_each - 1) * gpus < replicas <= on_each * gpus
    assert gpu_share("cpu", replicas, gpus) == gpu_share("cuda:1", replicas, gpus) == 0
    assert gpu_share("auto", replicas, 0) == 0


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
def test_replicas_are_one_server():
    if not shutil.which("unshare") or subprocess.run([*_ISOLATED, "true"], check=False).returncode:
        pytest.skip("no network namespace can be made")
    assert (
        subprocess.run(
            [*_ISOLATED, sys.executable, "-m", "benchmarks.replicas"], cwd=ROOT, timeout=900
        ).returncode
        == 0
    )


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
def test_a_private_ray_is_its_owners_alone_and_gives_a_replica_a_gpu(tiny):
    """Ray is told that there are two GPUs. The replica finds none, and computes on the CPU."""
    if not shutil.which("unshare") or subprocess.run([*_ISOLATED, "true"], check=False).returncode:
        pytest.skip("no network namespace can be made")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "RAY_AUTH_MODE": "disabled"}
    command = [*_ISOLATED, sys.executable, "-c", _SERVING, tiny.folder]
    found = json.loads(subprocess.check_output(command, env=env, timeout=300))
    assert all(ip_address(host.removeprefix("::ffff:")).is_loopback for host in found["hosts"])
    assert found["ready"] and found["owner"] == 1 and "AuthenticationError" in found["stranger"]
    assert found["mode"] == 0o700 and found["status"] == 0 and not Path(found["folder"]).exists()
