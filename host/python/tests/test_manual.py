"""The manual's examples, run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from nodes import Nodes

ROOT = Path(__file__).parents[3]


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"\n```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def follow(nodes: Nodes, *pages: str) -> None:
    """A block that starts with a file's name is that file. The rest are one program, and then `wasmgrid` commands."""
    program = ""
    for block in (block for page in pages for block in blocks(page, "python")):
        if named := re.match(r"# (\w+\.py)\n", block):
            (nodes.folder / named[1]).write_text(block)
        else:
            program += block
    subprocess.run(
        [sys.executable, "-c", program], cwd=nodes.folder, env=os.environ | nodes.variables, check=True, timeout=300
    )
    for line in (
        line for page in pages if page != "README.md" for block in blocks(page, "sh") for line in block.splitlines()
    ):
        words = shlex.split(line, comments=True)
        if words[0] == "pytest":
            subprocess.run([sys.executable, "-m", *words], cwd=nodes.folder, check=True, timeout=120)
        elif words[0] == "wasmgrid" and words[1] != "dev":
            nodes.run(*words[1:])


@pytest.mark.usefixtures("grid")
def test_the_python_pages(nodes: Nodes) -> None:
    follow(nodes, "docs/python.md", "docs/python-jobs.md")


@pytest.mark.usefixtures("grid")
def test_the_readme(nodes: Nodes) -> None:
    (nodes.folder / "orders.csv").write_text("order_id,user_id,total\n1,47,1900.00\n2,47,5.25\n")
    nodes.run("load", "orders", "orders.csv", "--key", "order_id,user_id", "--affinity", "user_id")
    follow(nodes, "README.md")
