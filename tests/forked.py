"""Server processes that are forked from one that has imported torch already, which saves each several seconds."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["cutline.cli", "cloud_server.listen", "tests.quick_profiles", __name__])


def _run(arguments, env, folder, stderr, prepare):
    from cutline.cli import main

    os.dup2(stderr.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if prepare:
        prepare()
    sys.argv = ["cutline", *arguments]
    main()


class Forked:
    """As much of `subprocess.Popen` as is used for `python -m cutline`."""

    def __init__(self, command, env, preexec_fn=None, **_):
        reader, writer = _CONTEXT.Pipe(duplex=False)
        settings = command[3:], dict(env or os.environ), Path.cwd(), writer, preexec_fn
        self._process = _CONTEXT.Process(target=_run, args=settings, daemon=True)
        with writer:
            self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate
        self.stderr = os.fdopen(os.dup(reader.fileno()))

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def popen(command, **options):
    """A server in another source tree, which `cwd` names, must import its own code."""
    return (subprocess.Popen if "cwd" in options else Forked)(command, **options)
