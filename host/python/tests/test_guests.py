"""Jobs in Python, in memory and on nodes."""

import decimal
import json
import subprocess
import sys
from pathlib import Path

import pytest
import samples
import trials
import wasmgrid
from nodes import Nodes
from wasmgrid.guest import testing

ROWS = samples.rows()
with decimal.localcontext(prec=80):
    TOTAL = sum(row["w"] or 0 for row in ROWS)


@pytest.fixture(scope="module")
def module() -> wasmgrid.Module:
    return wasmgrid.Module(trials.__file__)


@pytest.fixture
def compute(grid: wasmgrid.Grid) -> wasmgrid.Compute:
    grid.admin.create_cache("kinds", samples.COLUMNS, key="id", partitions=4).load(ROWS)
    return grid.compute("kinds")


def test_in_memory() -> None:
    grid = testing.Grid()
    grid.create_cache("kinds", samples.COLUMNS, key="id", partitions=4)
    grid.create_cache("copies", samples.COLUMNS, key="id", affinity="id", colocate_with="kinds")
    grid.load("kinds", ROWS)
    assert samples.by_id(grid.broadcast(trials.echo, "kinds").rows) == ROWS
    assert grid.broadcast(trials.residues, "kinds", {"n": 1}).value == [[0, 4]]
    assert decimal.Decimal(grid.broadcast(trials.total, "kinds").value) == TOTAL
    with pytest.raises(ZeroDivisionError):
        grid.affinity_call(trials.fail, "kinds", 7)
    with pytest.raises(wasmgrid.Refused, match="scope"):
        grid.affinity_call(trials.misbehave, "kinds", 7, "cx.cache('kinds').get(8)")
    grid.each_partition(trials.copy, "kinds")
    assert samples.by_id(grid.rows("copies")) == ROWS


def test_every_value_crosses_the_sandbox(
    grid: wasmgrid.Grid, compute: wasmgrid.Compute, module: wasmgrid.Module
) -> None:
    assert samples.by_id(compute.call(module.job("echo")).rows()) == ROWS
    copies = grid.admin.create_cache("copies", samples.COLUMNS, key="id", affinity="id", colocate_with="kinds")
    assert len(list(compute.call(module.job("copy"), each_partition=True).parts())) == 4
    assert samples.by_id(copies.scan()) == ROWS
    copies.truncate()
    assert compute.call(module.job("echo")).into_cache("copies") == len(ROWS)
    assert samples.by_id(copies.scan()) == ROWS


def test_results_reach_reduce_as_they_are(
    grid: wasmgrid.Grid, compute: wasmgrid.Compute, module: wasmgrid.Module
) -> None:
    grid.admin.deploy("trials", module)
    assert compute.broadcast("trials:residues", {"n": 1}) == [[0, 4]]
    assert decimal.Decimal(compute.each_partition("trials:total")) == TOTAL
    assert sum(sum(part["result"].values()) for part in compute.call("trials:residues").parts()) == 10
    assert compute.affinity_call(7, "trials:query", "select id + $1 as n, id as n from kinds") == [{"n": 14, "n_2": 7}]
    assert json.loads(str(*grid.sql("call trials.residues('kinds', args => '{\"n\": 1}')").to_list()[0].values())) == [
        [0, 4]
    ]


@pytest.mark.usefixtures("compute")
def test_a_call_sees_nothing_of_the_last(grid: wasmgrid.Grid, module: wasmgrid.Module) -> None:
    lines: list[tuple[str, str]] = []
    compute = grid.compute("kinds", on_log=lambda node, text: lines.append((node, text)))
    results = [compute.affinity_call(7, module.job("remember")) for _ in range(100)]
    assert {count for count, _ in results} == {1}
    assert len({number for _, number in results}) == 100
    assert lines == [(lines[0][0], f"on {lines[0][0]}")] * 100


def test_an_exception_has_its_traceback(
    grid: wasmgrid.Grid, compute: wasmgrid.Compute, module: wasmgrid.Module
) -> None:
    with pytest.raises(wasmgrid.JobFailed, match=r'(?s)ZeroDivisionError.*"trials.py", line \d+, in fail\s+return 1 /'):
        compute.affinity_call(7, module.job("fail"))
    assert grid.cache("kinds").get(7) == ROWS[7]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("open('trials.py')", "FileNotFoundError"),
        ("time.sleep(100)", "time limit"),
        ("sum(range(10**12))", "time limit"),
        ("len(bytearray(400 << 20))", "memory"),
        ("(lambda f: f(f))(lambda f: f(f))", "RecursionError"),
        ("float('nan')", "JSON"),
        ("__import__('sys').exit(3)", "SystemExit"),
        ("cx.emit({'a': 1}) or cx.emit({'b': 1})", "columns"),
        ("cx.cache('kinds').get(8)", "scope"),
    ],
)
@pytest.mark.usefixtures("compute")
def test_a_job_that_misbehaves_is_told_why(grid: wasmgrid.Grid, module: wasmgrid.Module, code: str, cause: str) -> None:
    compute = grid.compute("kinds", timeout=2)
    with pytest.raises(wasmgrid.JobFailed, match=cause):
        compute.affinity_call(7, module.job("misbehave"), code)
    assert compute.affinity_call(7, module.job("misbehave"), "__import__('difflib').__name__") == "difflib"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("from dateutil.parser import parse\nvalue = parse('25 March 2024').month", "3"),
        ("from helpers.numbers import value", "47"),
        ("import numpy", "`numpy` needs native code"),
        ("import absent", "No module named 'absent'"),
        ("def (", "edited.py, line 1"),
    ],
)
@pytest.mark.usefixtures("compute")
def test_imports(nodes: Nodes, tmp_path: Path, source: str, said: str) -> None:
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "numbers.py").write_text("value = 47")
    file = tmp_path / "edited.py"
    file.write_text(
        f"{source}\nfrom wasmgrid.guest import job\n@job\ndef f(cx): return value", "utf-8-sig", newline="\r\n"
    )
    done = nodes.attempt("run", file, "--cache", "kinds", "--affinity-key", 7, "--format", "json")
    if said.isdigit():
        assert done.returncode == 0, done.stderr
        assert said in done.stdout
    else:
        assert done.returncode == 1
        assert said in done.stderr


def test_a_new_project_passes_its_own_test(nodes: Nodes, tmp_path: Path) -> None:
    nodes.run("job", "new", "--python", tmp_path / "reports")
    subprocess.run([sys.executable, "-m", "pytest", "--quiet"], cwd=tmp_path / "reports", check=True, timeout=120)


@pytest.mark.usefixtures("compute")
def test_an_edit_sends_only_the_sources(grid: wasmgrid.Grid, tmp_path: Path) -> None:
    def run(value: int) -> None:
        file.write_text(f"from wasmgrid.guest import job\n@job(reduce=max)\ndef f(cx): return {value}")
        assert grid.compute("kinds").broadcast(wasmgrid.Module(file).job()) == value

    def loopback_bytes() -> int:
        return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])

    file = tmp_path / "edited.py"
    run(1)
    before = loopback_bytes()
    run(2)
    assert loopback_bytes() - before < 15 << 20
