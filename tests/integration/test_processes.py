"""Signals, forks, full disks, memory limits, and outputs that would destroy data."""

import gzip
import os
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kakure as kk
from kakure import io

MODEL = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], kk.Gaussian([0, 9], [1, 1]), columns=["y"])
TABLE = "y\n0.5\n9.5\n0.25\n"
COMMAND = sys.executable, "-m", "kakure"
TIMEOUT_SECONDS = 300


@pytest.fixture(autouse=True)
def save_inputs(run_cli, monkeypatch):
    MODEL.save("m.json")
    Path("a.csv").write_text(TABLE)
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").resolve()))


def list_files():
    return sorted(map(str, Path().rglob("*")))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_with_limit(limit, value, arguments):
    """Run a command under a resource limit, and return its standard error."""
    script = f"""
import resource, kakure.cli
resource.setrlimit(resource.{limit}, ({value}, {value}))
kakure.cli.main()
"""
    environment = os.environ | {"KAKURE_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_signal_removes_the_copy_of_standard_input(number):
    before = list_files()
    with subprocess.Popen([*COMMAND, "score", "m.json", "-"], stdin=subprocess.PIPE) as process:
        wait_until(lambda: list(Path("temporary").glob("*/*")))
        process.send_signal(number)
        assert process.wait(TIMEOUT_SECONDS) in (-number, 128 + number)
    assert list_files() == before


def test_sigterm_removes_the_temporary_files_of_functions():
    Path("a.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    before, script = (
        list_files(),
        """
import signal
from kakure import io
data = io.read("a.csv.gz")
with io.files.open_output("a.csv") as file:
    file.write(b"partial")
    signal.raise_signal(signal.SIGTERM)
""",
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGTERM
    assert (list_files(), Path("a.csv").read_text()) == (before, TABLE)


def test_signal_handlers_are_restored_and_never_replaced():
    script = """
import signal, kakure
kakure.load("m.json").save("m.json")
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
signal.signal(signal.SIGTERM, print)
data = kakure.io.read("a.csv")
assert signal.getsignal(signal.SIGTERM) is print
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_forked_child_leaves_the_dataset_of_its_parent_intact():
    Path("a.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    script = """
import gc, os, signal
from kakure import io
data = io.read("a.csv.gz")
if os.fork() == 0:
    signal.alarm(60)
    data = io.read("a.csv")
    gc.collect()
    os._exit(0)
print(os.wait()[1], data.files[0].get_location(2))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"0 a.csv.gz: row 4\n"


def test_datasets_hold_no_threads():
    io.read("a.csv")
    before = psutil.Process().num_threads()
    datasets = [io.read("a.csv") for _ in range(10)]
    assert psutil.Process().num_threads() - before < len(datasets)


def test_database_uses_thread_count_from_set_threads():
    database = io.read("a.csv").database
    before = psutil.Process().num_threads()
    kk.set_threads(1)
    try:
        assert database.fetch_value("SELECT current_setting('threads')") == 1
        assert psutil.Process().num_threads() <= before
    finally:
        kk.set_threads(None)
        database.close()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit b.csv -n 1 -o a.csv", "a.csv: .*not a model"),
        ("fit a.csv -n 1 --checkpoint a.csv", "also an input"),
        ("fit b.csv -n 1 --held-out a.csv -o hard.csv", "also an input"),
        ("fit b.csv -n 1 --checkpoint new -o new", "--checkpoint: .*also that of --output"),
        ("decode m.json a.csv -o link.csv", "also an input"),
        ("decode m.json b.csv -o a.csv", "same layout as an input"),
        ("report m.json b.csv -o a.csv", "not a page"),
        ("sample m.json --to csv -o m.json", "also an input"),
    ],
)
def test_output_does_not_replace_data(run_cli, command, message):
    Path("b.csv").write_text("y\n1.5\n2.5\n")
    Path("link.csv").symlink_to("a.csv")
    Path("hard.csv").hardlink_to("a.csv")
    with pytest.raises(SystemExit, match=message):
        run_cli(command)
    assert Path("a.csv").read_text() == TABLE


def test_report_does_not_replace_the_file_that_its_data_map():
    np.save("x.npy", [0.5, 9.5])
    with pytest.raises(kk.InputError, match="the file that x maps"):
        kk.report(MODEL, np.load("x.npy", mmap_mode="r"), "x.npy")


def test_earlier_result_is_replaced(run_cli):
    for name in "first.csv", "second.csv", "second.csv":
        run_cli(f"decode m.json a.csv -o {name}")
    run_cli("decode m.json first.csv -o second.csv")
    assert "input_state" in Path("second.csv").read_text()


@pytest.mark.parametrize("arguments", ["- -o a.csv", "- --method filter", "a.csv"])
def test_redirected_input_is_not_an_output(arguments):
    with Path("a.csv").open() as stdin, Path("a.csv").open("a") as stdout:
        command = [*COMMAND, "decode", "m.json", *arguments.split()]
        result = subprocess.run(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE)
    assert b"also an input" in result.stderr
    assert Path("a.csv").read_text() == TABLE


def test_unwritable_output_is_rejected_before_fit(run_cli, monkeypatch):
    def deny_permission(path):  # Permissions do not stop root.
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(Path, "touch", deny_permission)
    monkeypatch.setattr(kk, "fit", pytest.fail)
    with pytest.raises(SystemExit, match=r"new\.json: Permission denied"):
        run_cli("fit a.csv -n 1 -o new.json")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("a.csv -o out.parquet", "out.parquet"),
        ("a.csv -o out.csv", "out.csv"),
        ("a.csv -o out.tsv", "temporary"),
        ("a.csv.gz -o out.csv", "temporary"),
    ],
)
def test_failed_write_names_the_file(run_cli, arguments, name):
    np.savetxt("a.csv", MODEL.sample(5000)[0], header="y", comments="")
    Path("a.csv.gz").write_bytes(gzip.compress(Path("a.csv").read_bytes()))
    run_cli("decode m.json a.csv")  # Fill the kernel cache first.
    before = list_files()
    message = run_with_limit("RLIMIT_FSIZE", 10_000, f"decode m.json {arguments}")
    assert message.endswith(f"{name}: File too large.")
    assert list_files() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no full device")
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_full_device_is_named(run_cli, format):
    with pytest.raises(SystemExit, match="/dev/full: No space left"):
        run_cli(f"decode m.json a.csv --to {format} -o /dev/full")


def write_repeated_gzip(path):
    path.write_bytes(gzip.compress(b"0.5\n" * 2**22) * 200)


def write_padded_rows(path):
    path.write_text("y" + ",z" * 9000 + "\n" + "1,2\n" * 100_000)


def write_constant_parquet(path):
    table = pa.table({"y": np.zeros(2**22)})
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(20):
            writer.write_table(table)


def write_workbook(path, cells=b"", padding=0):
    book = openpyxl.Workbook()
    book.active.append(["y"])
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as old, zipfile.ZipFile(path, "w", 8) as new:
        for name in old.namelist():
            end = cells + b" " * padding + b"</sheetData>"
            new.writestr(name, old.read(name).replace(b"</sheetData>", end))


def write_distant_cell(path):
    cells = [*((row, "A") for row in range(2, 100_000)), (900_000, "CV")]
    template = '<row r="{0}"><c t="n" r="{1}{0}"><v>{0}.5</v></c></row>'
    write_workbook(path, "".join(template.format(*cell) for cell in cells).encode())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (write_repeated_gzip, "expands to over 100 times its size"),
        (write_padded_rows, "expands to over 100 times its size"),
        (lambda path: write_workbook(path, padding=2**27), "expands to over 100 times its size"),
        (
            lambda path: path.write_bytes(gzip.compress(b"1," * 2**24)),
            "line 1: the line has more than",
        ),
        (write_constant_parquet, "rows of input needs about 1.2 GB"),
        (write_distant_cell, "as far as column CV and row 900,000"),
    ],
)
def test_small_file_that_expands_is_rejected_within_1_gb(write, message):
    write(Path("input"))
    assert message in run_with_limit("RLIMIT_AS", 2**30, "score m.json input")


def test_concurrent_reports_are_identical_and_leave_matplotlib_unchanged():
    x, settings = MODEL.sample(30)[0], matplotlib.rcParams.copy()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: kk.report(MODEL, x, f"{index}.html"), range(3)))
    assert len({path.read_bytes() for path in Path().glob("*.html")}) == 1
    assert matplotlib.rcParams.copy() == settings


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("bedgraph", "c\t0\t100\t0.5\nc\t100\t200\t9.5\n"),
        ("bed", "c\t0\t100\t1\nc\t100\t200\t1\n"),
        ("csv", "{number}.5\n9.{number}\n"),
        ("tsv", "Site {name}\n\ny\n0.5\n9.5\n"),
        ("parquet", None),
    ],
)
def test_glob_replaces_an_earlier_result_but_not_a_sibling(run_cli, suffix, content):
    for number, name in enumerate("pq"):
        if content is None:
            pq.write_table(pa.table({"y": [0.5, 9.5]}), f"{name}.parquet")
        else:
            Path(f"{name}.{suffix}").write_text(content.format(name=name, number=number))
    before = Path(f"p.{suffix}").read_bytes()
    with pytest.raises(SystemExit, match="same layout as an input"):
        run_cli(f"decode m.json -o p.{suffix} q.{suffix}")
    assert Path(f"p.{suffix}").read_bytes() == before
    for option in "", "", "--segments", "--segments":
        run_cli(f"decode m.json q.{suffix} -o result.{suffix} {option}")


def test_glob_does_not_replace_another_treebank(run_cli):
    for word in "pq":
        Path(f"{word}.conllu").write_text(f"1\t{word}\t_\tX\t_\t_\t0\troot\t_\t_\n\n")
    run_cli("fit p.conllu q.conllu --labels upos -o tagger.json")
    with pytest.raises(SystemExit, match="same layout as an input"):
        run_cli("decode tagger.json -o p.conllu q.conllu")
    for _ in range(2):
        run_cli("decode tagger.json q.conllu -o result.conllu")
    assert "\tp\t" in Path("p.conllu").read_text()
