"""BED and bedGraph, in and out."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kakure as kk
from kakure import io

MODEL = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], kk.Poisson([1, 30]), ["low", "high"])
BINS = (
    "chr2\t1000\t1100\t1\nchr2\t1100\t1200\t0\nchr2\t1200\t1300\t31\nchr2\t1500\t1600\t29\n"
    "chr2\t1600\t1642\t33\nHLA-A*01:01\t0\t100\t30\n007\t100\t200\t2\n"
)
SEGMENTS = (
    "chr2\t1000\t1200\tlow\nchr2\t1200\t1300\thigh\nchr2\t1500\t1642\thigh\n"
    "HLA-A*01:01\t0\t100\thigh\n007\t100\t200\tlow\n"
)


@pytest.fixture(autouse=True)
def save_model(run_cli):
    MODEL.save("m.json")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.bedGraph", BINS),
        ("a.bed", BINS.replace("\t", " ")),
        ("a.bg", BINS.replace("\n", "\r\n")),
        ("a.bdg", f'browser hide all\n# made today\ntrack type=bedGraph name="a b"\n{BINS}'),
        ("a.bed", f"#chrom\tstart\tend\tdepth\n{BINS}"),
        ("a.bed", f"chrom\tstart\tend\tdepth\n{BINS}"),
        ("unnamed", BINS),
        ("a.bed.gz", BINS),
    ],
)
def test_bins_become_merged_segments_with_the_same_coordinates(run_cli, name, content):
    Path(name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(content.encode()))
    assert run_cli(f"decode m.json {name} --to bed") == SEGMENTS


def test_bedgraph_output_numbers_named_states(run_cli):
    Path("a.bg").write_text(BINS)
    run_cli("decode m.json a.bg -o out.bedGraph")
    assert Path("out.bedGraph").read_text() == SEGMENTS.replace("low", "0").replace("high", "1")


def test_each_chromosome_is_a_sequence_in_order_of_start():
    Path("a.bg").write_text("chr1\t100\t200\t4\nchr2\t0\t100\t7\nchr1\t0\t100\t2\n")
    data = io.read("a.bg", model=MODEL)
    expected = MODEL.log_likelihood([2, 4, 7], [2, 1])
    assert MODEL.log_likelihood(data.x, **data.options) == pytest.approx(expected)


def test_extra_bed_column_is_selected_by_name_or_number():
    Path("a.bed").write_text("chr1\t0\t9\tpeak one\t4\t+\t7\nchr1\t9\t18\tpeak two\t5\t-\t8\n")
    assert io.read("a.bed", "score")["score"].tolist() == [4, 5]
    assert io.read("a.bed", "7")["7"].tolist() == [7, 8]


def test_several_tables_keep_their_chromosome_names(run_cli):
    for name in "ab":
        Path(f"{name}.csv").write_text(f"Chr,End,Start,n\n{name},30,20,30\n{name},20,10,1\n")
    assert run_cli("decode m.json a.csv b.csv -c n --by chr --time start --to bed") == (
        "a\t10\t20\tlow\na\t20\t30\thigh\nb\t10\t20\tlow\nb\t20\t30\thigh\n"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,n\n1,4\n", "BED needs coordinates"),
        ("chrom,start,end,n\nc,1.5,9,4\n", 'row 2, column "start": a coordinate must be'),
        ("chrom,start,end,n\nc,0,NA,4\n", 'row 2, column "end": a coordinate must be'),
        ("chrom,start,end,n\nc,9,1,4\n", "row 2: the interval ends before its start"),
    ],
)
def test_bed_output_needs_valid_coordinates(run_cli, content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(SystemExit, match=message):
        run_cli("decode m.json a.csv -c n -o out.bed")


@pytest.mark.skipif(not (shutil.which("bedtools") or os.environ.get("CI")), reason="no bedtools")
def test_bedtools_merges_the_decoded_bins_into_the_same_segments(run_cli):
    starts = 50 * np.flatnonzero(np.random.default_rng(0).random(400) < 0.9)
    bins = {"chrom": np.where(starts < 9000, "chr1", "chrX"), "start": starts, "end": starts + 50}
    frame = pd.DataFrame(bins | {"value": MODEL.sample(len(starts))[0]})
    frame.to_csv("a.bedGraph", sep="\t", header=False, index=False)
    run_cli("fit a.bedGraph --states 2 --family poisson -o fitted.json")
    run_cli("decode fitted.json a.bedGraph -o segments.bed")
    rows = run_cli("decode fitted.json a.bedGraph --to tsv").splitlines()[1:]
    merged = []
    for state in "01":
        text = "".join(f"{row}\n" for row in rows if row.split("\t")[4] == state)
        command = ["bedtools", "merge", "-i", "-", "-c", "5", "-o", "distinct"]
        merged.append(subprocess.check_output(command, input=text, text=True))
    expected = subprocess.check_output(["bedtools", "sort"], input="".join(merged), text=True)
    assert all(merged)
    assert Path("segments.bed").read_text() == expected
    command = ["bedtools", "jaccard", "-a", "segments.bed", "-b", "a.bedGraph"]
    assert subprocess.check_output(command, text=True).split()[-2] == "1"
