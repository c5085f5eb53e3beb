"""The examples in the README and the manual."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from cutline.server_process import ServerProcess

ROOT = Path(__file__).parents[1]
ADDRESS = re.compile(r"(127\.0\.0\.1|gpu-box):8000")


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def section(page, title):
    return (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"## {title}\n")[1].split("\n## ")[0]


class Reader(ExitStack):
    """Follows a page from top to bottom in the current folder. It installs nothing, and its server is on loopback.

    `printed` has each command's and each program's output, and `names` has the programs' variables.
    """

    def __init__(self, cli, capsys):
        super().__init__()
        self._cli, self._capsys, self.server, self.printed, self.names = cli, capsys, None, [], {}
        self.enter_context(patch.dict(os.environ, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}"))

    def follow(self, text):
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "sh":
                for line in code.splitlines():
                    self._command(self._addressed(line))
            elif file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code, encoding="utf-8")
            else:
                exec(self._addressed(code), self.names)
                self.printed.append(self._capsys.readouterr().out)

    def _addressed(self, text):
        return ADDRESS.sub(f"127.0.0.1:{self.server.port}", text) if self.server else text

    def _command(self, line):
        match shlex.split(line.replace(" --host 0.0.0.0", ""), comments=True):
            case ["pip" | "make" | "source", *_]:
                pass
            case ["cutline", "serve", *arguments]:
                self.server = self.enter_context(ServerProcess(*arguments))
            case ["cutline", *arguments]:
                ended = self._cli(*arguments)
                assert ended.returncode == 0, ended.stderr
                self.printed.append(ended.stdout)
            case ["export", "CUTLINE_TOKEN=TOKEN"]:
                os.environ["CUTLINE_TOKEN"] = re.search(r"^cutline_\S+", self.printed[-1], re.MULTILINE)[0]
            case ["export", setting, *_]:
                name = setting.partition("=")[0]
                os.environ[name] = _shell(f'{line}; printf %s "${name}"')
            case ["python", program, *arguments]:
                with patch.object(sys, "argv", [program, *arguments]):
                    runpy.run_path(str(ROOT / program), run_name="__main__")
                self.printed.append(self._capsys.readouterr().out)
            case _:
                self.printed.append(_shell(line))


def _shell(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
