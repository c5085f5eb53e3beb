"""Runs a provider in a child process, so that a driver that crashes or hangs takes only that process with it."""

from __future__ import annotations

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from shared.errors import EngineFailed

PATIENCE_S = 60.0  # for starting, for loading a session and for one run


class Crashed(EngineFailed):
    """The process raised a fatal signal itself."""


def _gist(text: str) -> str:
    """Picks the cause out of ONNX Runtime's message. It comes last, after the C++ function that met it."""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", text)
    lines = re.findall(r"(?m)^\S.*", uncoloured) or [""]  # a stack's lines are indented
    return re.split(r" : |(?<=\.) (?=[A-Z])", lines[-1].strip())[-1][-200:].rstrip(".")


def _end(process: subprocess.Popen[str], parent: int) -> None:
    if os.getpid() == parent:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        process.kill()
        process.wait()


class Worker:
    """One provider's process, which ends when the last reference to this object is dropped."""

    def __init__(self, plugin: str = "", patience_s: float = PATIENCE_S) -> None:
        self._patience_s, self._parent, self._key = patience_s, os.getpid(), secrets.token_hex(16)
        # NVIDIA's libraries round float32 to TF32 unless told not to, and TensorRT has no option for it.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NVIDIA_TF32_OVERRIDE": "0"}
        try:
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the process)
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("worker.py"), plugin],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=env,
                text=True,
                start_new_session=True,  # Ctrl-C is for the parent, which may still have calls to finish
            )
        except OSError as error:
            raise EngineFailed(f"its process cannot be started ({error})") from error
        weakref.finalize(self, self._log.close)
        weakref.finalize(self, _end, self.process, self._parent)
        with self.watched():
            assert self.process.stdin and self.process.stdout
            print(self._key, file=self.process.stdin, flush=True)
            self._address, self.providers = json.loads(self.process.stdout.readline())

    @property
    def is_alive(self) -> bool:
        """Whether the process runs and is this one's child. After a fork, the parent's connections are not to be used."""
        return os.getpid() == self._parent and self.process.poll() is None

    def connect(self) -> Any:
        with self.watched():
            return Client(self._address, authkey=self._key.encode())

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raises EngineFailed, with the last thing that the process printed, if it fails, dies or takes too long."""
        if not self.is_alive:
            raise EngineFailed("its process has ended")
        printed, timer = self._log.tell(), threading.Timer(self._patience_s, self.process.kill)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (EngineFailed, EOFError, OSError, ValueError) as error:
            failure = error if isinstance(error, EngineFailed) else self._death(timer)
            self._log.seek(printed)
            said = _gist(self._log.read().decode(errors="replace"))
            raise type(failure)(f"{failure} ({said})" if said not in str(failure) else str(failure)) from None
        finally:
            timer.cancel()

    def _death(self, timer: threading.Timer) -> EngineFailed:
        _end(self.process, self._parent)
        if timer.finished.is_set():
            return EngineFailed(f"it gave no answer in {self._patience_s:g} s")
        if (code := self.process.returncode) < 0 and -code != signal.SIGKILL:
            return Crashed(f"its process crashed: {signal.strsignal(-code)}")
        return EngineFailed(f"its process ended with the status {code}")


class Session:
    """A session in a worker, with the `run` of an `InferenceSession`. Its runs take turns, which DirectML requires."""

    def __init__(self, worker: Worker, *loading: Any) -> None:
        self._worker, self._connection, self._turn = worker, worker.connect(), threading.Lock()
        self.run(*loading)

    def run(self, *request: Any) -> list[Any]:
        with self._turn, self._worker.watched():
            try:
                self._connection.send(request)
                reply = self._connection.recv()
            except BaseException:  # after a Ctrl-C, the next request would get this one's reply
                self._connection.close()
                raise
            if isinstance(reply, str):
                raise EngineFailed(_gist(reply))
            return reply
