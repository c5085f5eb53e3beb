"""A server process on a folder of bundles, and what an operator does to it."""

import os
import shutil
from contextlib import contextmanager

import httpx

from cutline.server_process import ServerProcess


class Operator:
    def __init__(self, folder, server, http):
        self.folder, self.server, self.url, self.http = folder, server, server.url, http

    def put(self, bundle, name="tiny"):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return shutil.copytree(bundle.folder, self.folder / name)

    def reload(self, name="tiny"):
        return self.http.post(f"/models/{name}/reload")

    def roll_out(self, bundle):
        self.put(bundle)
        assert self.reload().json()["fingerprint"] == bundle.fingerprint

    def model(self):
        return self.http.get("/models/tiny").json()

    def devices(self, **query):
        return {row["name"]: row for row in self.http.get("/devices", params=query).json()}


@contextmanager
def operating(folder, bundle, *flags, token=None):
    shutil.copytree(bundle.folder, folder / "tiny", dirs_exist_ok=True)
    env = token and os.environ | {"CUTLINE_TOKEN": token}
    headers = token and {"authorization": f"Bearer {token}"}
    with (
        ServerProcess(folder, "--device", "cpu", *flags, env=env) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as http,
    ):
        yield Operator(folder, server, http)
