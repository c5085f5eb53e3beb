"""The manual's nginx configuration, run by a real nginx on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests import zoo
from tests.manual import ROOT


@contextmanager
def behind_nginx(port, folder):
    """Yields the server's address there, and the certificate to trust."""
    if not (shutil.which("nginx") and shutil.which("openssl")):
        pytest.skip("nginx or openssl is not on PATH")
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=server "
    )
    certify += "-keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        front = free.getsockname()[1]
    site = (ROOT / "deploy/nginx.conf").read_text(encoding="utf-8")
    for old, new in (
        (":8000", f":{port}"),
        ("listen 443", f"listen 127.0.0.1:{front}"),
        ("/etc/cutline", str(folder)),
    ):
        site = site.replace(old, new)
    scratch = "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    start = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{start} http {{ access_log off; {scratch}\n{site} }}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", front)) == 0

    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as nginx:
        try:
            zoo.eventually(listens)
            yield f"https://127.0.0.1:{front}/cutline", folder / "cert.pem"
        finally:
            nginx.terminate()
