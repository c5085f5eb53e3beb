"""Runs `cutline serve` as a child process, which does not outlive its parent."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Mapping
from subprocess import PIPE, Popen
from typing import Any

from shared.errors import Unavailable


class ServerProcess:
    """Starts a server, and waits until it listens. With `port=0` it picks a free one."""

    def __init__(
        self, *arguments: Any, port: int = 0, env: Mapping[str, str] | None = None, **popen: Any
    ) -> None:
        command = [sys.executable, "-m", "cutline", "serve", "--port", str(port), *map(str, arguments)]
        command += ["--parent", str(os.getpid())]
        self.process = Popen(command, stderr=PIPE, text=True, env=env, **popen)
        self.log: deque[str] = deque(maxlen=1000)
        assert self.process.stderr is not None
        try:
            for line in self.process.stderr:
                self.log.append(line)
                if found := re.match(r"Serving at (\S+:(\d+))", line):
                    self.url, self.port = found[1], int(found[2])
                    threading.Thread(target=self.log.extend, args=(self.process.stderr,), daemon=True).start()
                    return
            raise Unavailable(
                f"The server did not start: {self.log[-1].strip() if self.log else 'it printed nothing'} "
                "Run cutline serve yourself to see all that it prints."
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> ServerProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
