"""The examples in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def section(page, title):
    return (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"## {title}\n")[1].split("\n## ")[0]
