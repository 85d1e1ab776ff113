"""Benchmark English tagging against NLTK's TnT, and Chinese word segmentation.

python benchmarks/tagging.py ../shared/data
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
from limits import measure_min_time
from nltk.tag.tnt import TnT

import kakure as kk


def read_treebank(path):
    """Return (words, tags) from a gzipped CoNLL-U file, each with one list per sentence."""
    blocks = gzip.decompress(path.read_bytes()).decode().strip().split("\n\n")
    rows = [[line.split("\t") for line in block.splitlines()] for block in blocks]
    rows = [[row for row in sentence if row[0].isdigit()] for sentence in rows]
    return [[row[1] for row in sentence] for sentence in rows], [
        [row[3] for row in sentence] for sentence in rows
    ]


def measure_first_and_min_time(call, budget=2.0):
    """Return the time of the first call, and the minimum time of calls totaling `budget` s."""
    times = []
    while sum(times) < budget:
        times.append(measure_min_time(call, 1))
    return times[0], min(times)


def benchmark_english(data_directory):
    words, tags = read_treebank(data_directory / "en_ewt-ud-train.conllu.gz")
    test_words, test_tags = read_treebank(data_directory / "en_ewt-ud-dev.conllu.gz")
    pairs = [list(zip(*sentence, strict=True)) for sentence in zip(words, tags, strict=True)]

    def train_peer():
        peer = TnT(C=True)
        peer.train(pairs)
        return peer

    peer = train_peer()
    first_seconds, tagging_seconds = measure_first_and_min_time(lambda: peer.tagdata(test_words))
    predictions = peer.tagdata(test_words)
    accuracy = np.mean(
        np.array([tag for sentence in predictions for _, tag in sentence])
        == np.concatenate(test_tags)
    )
    print(
        f"TnT: {accuracy:.2%}; training {measure_min_time(train_peer, 3):.3f} s, "
        f"tagging {tagging_seconds:.4f} s (first call {first_seconds:.4f} s)"
    )
    for order in 1, 2:
        model = kk.fit(words, labels=tags, order=order).model
        score = kk.evaluate(model, test_words, test_tags)
        training_seconds = measure_min_time(
            lambda order=order: kk.fit(words, labels=tags, order=order), 3
        )
        model = kk.fit(words, labels=tags, order=order).model
        first_seconds, tagging_seconds = measure_first_and_min_time(
            lambda model=model: model.viterbi(test_words).labels
        )
        with tempfile.TemporaryDirectory() as directory:
            model.save(path := Path(directory, "tagger.json"))
            load_seconds, size = measure_min_time(lambda: kk.load(path), 3), path.stat().st_size
        print(
            f"Order {order}: {score.accuracy:.2%} (known {score.known_accuracy:.2%}, unseen "
            f"{score.unseen_accuracy:.2%}); training {training_seconds:.3f} s, "
            f"tagging {tagging_seconds:.4f} s "
            f"(first call {first_seconds:.4f} s), loading {size / 1e6:.1f} MB {load_seconds:.3f} s"
        )


def benchmark_chinese(data_directory):
    def read_characters_and_tags(name):
        sentences, _ = read_treebank(data_directory / f"zh_gsdsimp-ud-{name}.conllu.gz")
        tags = [
            "".join("B" + "M" * (len(word) - 2) + "E" if word[1:] else "S" for word in sentence)
            for sentence in sentences
        ]
        return [list("".join(sentence)) for sentence in sentences], tags

    def get_word_spans(tags):
        ends = [i + 1 for i, tag in enumerate(tags) if tag in "ES"]
        return set(zip([0, *ends], ends, strict=False))

    (x, tags), (test_x, test_tags) = (
        read_characters_and_tags("dev"),
        read_characters_and_tags("test"),
    )
    for order in 1, 2:
        path = kk.fit(x, labels=tags, order=order).model.viterbi(test_x)
        predicted, expected = get_word_spans(path.labels), get_word_spans("".join(test_tags))
        score = 200 * len(predicted & expected) / (len(predicted) + len(expected))
        print(f"Chinese, order {order}: word F1 {score:.2f}")


if __name__ == "__main__":
    benchmark_english(Path(sys.argv[1]))
    benchmark_chinese(Path(sys.argv[1]))
