"""What a faulty link answers, and to which requests."""

import json
import re

from shared.machine import home


def canned(status, code="", headers=""):
    body = json.dumps({"code": code, "message": "Canned."}) if code else "<html>Sign in</html>"
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{headers}\r\n{body}".encode()


def larger_than(size_bytes):
    def test(head):
        found = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        return bool(found) and int(found[1]) > size_bytes

    return test


def held(bundle, file):
    """Where the device's cache keeps one of a bundle's files."""
    return home() / "cache" / "files" / bundle.manifest.files[file].sha256
