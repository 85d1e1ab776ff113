"""FASTA, CoNLL-U and plain text."""

import csv
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

import kakure as kk
from kakure import io

EXAMPLES = Path(__file__).parents[2] / "examples"
FASTA = ">one first\nAAtt\nNGGCc\n\n>two a>b\nggR"
SENTENCES = """# sent_id = first
# text = Don't _
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	VB	_	0	root	_	_
2	n't	not	PART	RB	_	1	advmod	_	SpaceAfter=No
2.1	go	go	VERB	_	_	_	_	1:x	_
3	_	_	_	_	_	1	dep	_	_

1	NA	_	PROPN	_	_	0	root	_	_

"""
ENCODERS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no final newline": lambda text: text.rstrip().encode(),
}

pytestmark = pytest.mark.usefixtures("run_cli")


def read_sequences(content, *columns, **options):
    Path("x").write_bytes(content if isinstance(content, bytes) else content.encode())
    data = io.read("x", *columns, **options)
    names, lengths = data.sequences
    parts = np.split(data[data.columns[0]], lengths.cumsum()[:-1])
    return dict(zip(names, map(list, parts), strict=True))


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_read_is_independent_of_encoding_and_line_ends(encode):
    assert read_sequences(encode(FASTA)) == {
        "one": [*"AATT", None, *"GGCC"],
        "two": ["G", "G", None],
    }
    assert read_sequences(encode(SENTENCES)) == {"first": ["Do", "n't", "_"], "2": ["NA"]}
    text = encode('"Don\'t," I said.\n\nनमस्ते। NA\n')
    assert read_sequences(text, format="words") == {
        1: ['"', "Don't", ",", '"', "I", "said", "."],
        3: ["नमस्ते", "।", "NA"],
    }
    assert read_sequences(encode("你好 吗\ne\u0301\n"), format="characters") == {
        1: [*"你好 吗"],
        2: ["\xe9"],
    }


def test_fasta_record_longer_than_block_is_read_completely():
    rng = np.random.default_rng(0)
    records = {
        f"r{i}": rng.choice([*"ACGT"], n).tolist() for i, n in enumerate([300_000, 1, 250_000])
    }
    wrapped = (re.sub("(.{61})", "\\1\n", "".join(letters)) for letters in records.values())
    assert (
        read_sequences("".join(map(">{}\n{}\n".format, records, wrapped, strict=True))) == records
    )


def test_fasta_protein_treats_n_as_residue():
    assert read_sequences(">p\nMNEX*\n") == {"p": ["M", "N", "E", None, "*"]}


def test_fasta_letters_match_lower_case_model_symbols():
    model = kk.HMM([1], [[1]], kk.Categorical([[0.25] * 4], "acgt"))
    assert read_sequences(">r\nAcgTn\n", model=model) == {"r": [*"acgt", None]}


def test_conllu_underscore_tag_is_missing():
    Path("x.conllu").write_text(SENTENCES)
    assert io.read("x.conllu", labels="UPOS")["upos"].tolist() == ["AUX", "PART", None, "PROPN"]


def test_decode_conllu_writes_tags_and_preserves_other_fields(run_cli):
    Path("x.conllu").write_text(SENTENCES)
    emissions = kk.Categorical([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]], ["Do", "n't", "_", "NA"])
    parts = [0.5, 0.5], [[0.5, 0.5]] * 2, emissions, ["X", "Y"]
    kk.HMM(*parts, label_column="upos").save("m.json")
    expected = SENTENCES.replace("AUX", "X").replace("PART", "X").replace("PROPN", "Y")
    assert run_cli("decode m.json x.conllu") == expected.replace("3\t_\t_\t_", "3\t_\t_\tY")
    kk.HMM(*parts).save("m.json")
    lines = run_cli("decode m.json x.conllu").splitlines()
    assert lines[4] == SENTENCES.splitlines()[4] + "|State=X"
    assert (
        run_cli("decode m.json x.conllu --to csv").splitlines()[1].startswith("first,1,Do,do,AUX")
    )


def test_decode_conllu_ignores_input_tags(run_cli):
    run_cli(f"fit {EXAMPLES}/train.conllu --labels upos --order 2 -o m.json")
    dev = (EXAMPLES / "dev.conllu").read_text()
    Path("wrong.conllu").write_text(re.sub(r"\t_\t[A-Z]+\t", "\t_\tADV\t", dev))
    assert run_cli("decode m.json wrong.conllu") == run_cli(f"decode m.json {EXAMPLES}/dev.conllu")


def test_cli_tagger_reaches_expected_accuracy_on_english(run_cli, shared_data_directory):
    run_cli(
        f"fit {shared_data_directory}/en_ewt-ud-train.conllu.gz --labels upos --order 2 -o m.json"
    )
    dev = shared_data_directory / "en_ewt-ud-dev.conllu.gz"
    result = json.loads(run_cli(f"evaluate m.json {dev} --json"))
    assert result["accuracy"] > 0.93 > result["unseen_accuracy"] > 0.5
    run_cli(f"decode m.json {dev} -o tagged.conllu.gz")
    before, after = (
        gzip.decompress(Path(p).read_bytes()).split(b"\n") for p in (dev, "tagged.conllu.gz")
    )
    n_changed = sum(a != b for a, b in zip(before, after, strict=True))
    assert n_changed == round(result["n_steps"] * (1 - result["accuracy"]))


def test_model_fitted_to_labelled_table_tags_characters(run_cli):
    Path("x.tsv").write_text(
        "s\tcharacter\ttag\n1\t你\tB\n1\t好\tE\n1\t吗\tS\n2\t吗\tS\n2\t你\tB\n2\t好\tE\n",
        encoding="utf-8",
    )
    run_cli("fit x.tsv --column character --labels tag --by s -o m.json")
    Path("x.txt").write_text("吗你好\n", encoding="utf-8")
    assert [row[:4] for row in csv.reader(run_cli("decode m.json x.txt").splitlines())] == [
        ["line", "position", "character", "state"],
        ["1", "1", "吗", "S"],
        ["1", "2", "你", "B"],
        ["1", "3", "好", "E"],
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (">r\n>s\nA\n", {}, 'record "r": the record is empty'),
        (">r\nAC1T\n", {}, 'record "r": "1" is not a base'),
        ("ACGT\n>r\nA\n", {"format": "fasta"}, 'FASTA begins with ">"'),
        (FASTA, {"columns": "y"}, "columns: x is FASTA, which does not support this option"),
        (FASTA, {"by": "id"}, "by: x is FASTA, which does not support this option"),
        (FASTA, {"family": "poisson"}, "FASTA holds symbols"),
        (SENTENCES.replace("\tRB", ""), {}, "line 5: CoNLL-U has 10 fields between tabs, but"),
        (SENTENCES.replace("\n3", "\n4"), {}, "line 7: expected word 3"),
        (SENTENCES, {"labels": "pos"}, 'Did you mean "'),
        ("\n \n", {"format": "words"}, "no text"),
    ],
)
def test_read_invalid_file_or_unsupported_option_reports_reason(content, options, message):
    with pytest.raises(kk.InputError, match=re.escape(message)):
        read_sequences(content, **options)


def test_short_protein_of_ambiguity_codes_is_not_dna():
    assert read_sequences(">p\nMKHDWSRVN\n") == {"p": list("MKHDWSRVN")}


def test_all_fasta_inputs_share_one_alphabet():
    Path("a.fa").write_text(">a\nGATN\n")
    Path("b.fa").write_text(">b\nMEEPQL\n")
    assert io.read(["a.fa", "b.fa"])["symbol"].tolist() == list("GATNMEEPQL")


def test_model_determines_fasta_alphabet():
    protein = kk.HMM([1], [[1]], kk.Categorical([[0.25] * 4], "MKHD"))
    assert read_sequences(">p\nMN\n", model=protein) == {"p": ["M", "N"]}
    dna = kk.HMM([1], [[1]], kk.Categorical([[0.25] * 4], "ACGT"))
    assert read_sequences(">p\nMNA\n", model=dna) == {"p": [None, None, "A"]}


def test_ambiguous_fasta_alphabet_names_the_option():
    with pytest.raises(kk.InputError, match="--format dna or --format protein"):
        read_sequences(">s\nGATMK\n")
    assert read_sequences(">s\nGATMK\n", format="dna") == {"s": [*"GAT", None, None]}
    assert read_sequences(">s\nGATMK\n", format="protein") == {"s": list("GATMK")}


def test_fasta_comments_and_concatenated_headers_are_skipped():
    assert read_sequences("; a > b\n>one\x01two\n;c >d\nAC\n; e\nGT\n") == {"one": list("ACGT")}
