"""Supervised and semi-supervised fitting, and decoding constrained by labels."""

import gzip
import zlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import BASIC_FAMILIES, build_random_model, build_reference_trellis, sample_sequences

import kakure as kk
from kakure.core.logarithms import logsumexp
from kakure.emissions.text import word_features

SENTENCES = [["the", "dog", "barks"], ["a", "cat", "sleeps"]]
TAGS = [["DET", "NOUN", "VERB"]] * 2


def read_treebank(path):
    blocks = gzip.decompress(path.read_bytes()).decode().strip().split("\n\n")
    rows = [[line.split("\t") for line in block.splitlines()] for block in blocks]
    rows = [[row for row in sentence if row[0].isdigit()] for sentence in rows]
    return [[row[1] for row in s] for s in rows], [[row[3] for row in s] for s in rows]


def build_bmes_tags(words):
    return "".join("B" + "M" * (len(word) - 2) + "E" if word[1:] else "S" for word in words)


def is_legal(tags):
    return "".join(tags).replace("M", "").replace("BE", "").strip("S") == "" and not (
        {"SM", "EM"} & set(map("".join, zip(["S", *tags], tags, strict=False)))
    )


@pytest.mark.parametrize("seed", range(8))
def test_inference_includes_only_paths_consistent_with_labels(seed, layout):
    rng = np.random.default_rng(seed)
    model = build_random_model(rng, BASIC_FAMILIES[seed % 4], 3, has_end=seed % 2)
    (x,) = sample_sequences(rng, model, [6])
    labels = [None, 2, {0, 1}, None, (0, 2), float("nan")]
    reference = build_reference_trellis(model, x)
    paths = reference.enumerate_paths()
    paths = paths[(paths[:, 1] == 2) & (paths[:, 2] != 2) & (paths[:, 4] != 1)]
    joint = reference.compute_joint_log_probabilities(paths)
    sequences, all_labels = [x] * 40, [labels] * 40
    assert_allclose(model.log_likelihoods(sequences, labels=all_labels), logsumexp(joint))
    assert_array_equal(
        model.viterbi(sequences, labels=all_labels).states, np.tile(paths[joint.argmax()], 40)
    )
    gamma = np.einsum("p,pti->ti", np.exp(joint - logsumexp(joint)), np.eye(3)[paths])
    assert_allclose(
        model.posteriors(sequences, labels=all_labels), np.tile(gamma, (40, 1)), atol=1e-12
    )


def test_fit_without_smoothing_gives_relative_frequencies():
    fit = kk.fit([["x", "y", "y"], ["y"]], labels=[["A", "A", "B"], ["B"]], pseudocounts=0)
    assert fit.model.states == ("A", "B")
    assert_allclose(fit.model.start, [0.5, 0.5])
    assert_allclose(fit.model.transitions, [[0.5, 0.5], [0, 0]])
    assert_allclose(fit.model.end, [0, 1])
    assert_allclose(fit.model.emissions.probabilities, [[0.5, 0.5], [0, 1]])
    assert fit.log_likelihood == pytest.approx(np.log(1 / 64))
    assert "Counted from the labels" in str(fit)


@pytest.mark.parametrize("family", ["diagonal", "full", "poisson"])
def test_supervised_fit_gives_sample_moments_per_state(family):
    x, states = build_random_model(np.random.default_rng(0), family, 3).sample(30_000)
    name, covariance = ("gaussian", family) if family != "poisson" else (family, None)
    model = kk.fit(x, family=name, covariance=covariance, labels=states).model
    means, *other_parameters = model.emissions.parameters.values()
    assert_allclose(means, [x[states == k].mean(axis=0) for k in range(3)])
    if other_parameters:
        assert_allclose(model.emissions.variances, [x[states == k].var(axis=0) for k in range(3)])
    assert model.end is None


def test_partial_labels_name_states_and_em_learns_the_rest():
    true_model = kk.HMM(
        [1, 0, 0], 0.85 * np.eye(3) + 0.05, kk.Gaussian([8, 0, 4], [1, 1, 1]), "abc"
    )
    x, states = true_model.sample(2000)
    labels = ["abc"[k] if t % 100 == 0 else None for t, k in enumerate(states)]
    fit = kk.fit(x, labels=labels, pseudocounts=0)
    assert fit.model.states == ("a", "b", "c")
    assert fit.log_likelihood == pytest.approx(
        kk.baum_welch(true_model, x, labels=labels).log_likelihood, abs=1e-3
    )
    partly_named = kk.fit(x, 3, labels=[label if label == "a" else None for label in labels]).model
    assert partly_named.states == (0, 1, "a")
    assert partly_named.emissions.means[2] == pytest.approx(8, abs=0.2)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("word", ["zebra", "Ωμέγα", "猫", "42"])
def test_unknown_word_does_not_change_other_tags(order, word):
    model = kk.fit(SENTENCES, labels=TAGS, order=order).model
    assert model.viterbi(["the", word, "barks"]).labels == TAGS[0]
    longer = model.viterbi(["a", word, "dog", "sleeps"]).labels
    assert [longer[0], *longer[2:]] == TAGS[0]


def test_unknown_word_is_tagged_by_features_in_any_script():
    stems = [a + b + c for a in "бвгд" for b in "иэя" for c in "клмн"]
    words = [[stem + "ть"] for stem in stems] + [[stem.title()] for stem in stems]
    words += [[stem + "ый"] for stem in stems]
    model = kk.fit(words, labels=[[tag] for tag in np.repeat(["verb", "name", "kind"], 48)]).model
    test_data = [np.array([word]) for word in ("читать", "Жора", "белый")]
    assert model.viterbi(test_data).labels == ["verb", "name", "kind"]


@pytest.mark.parametrize("unusual_word", ["cats", "", "a\0cat", "\ud800", "Dog", None])
def test_batched_text_scores_match_single_sentences(unusual_word):
    model = kk.fit([*SENTENCES, ["the\0", "éléphant", "dort"]], labels=TAGS + TAGS[:1]).model
    sentences = [
        ["the\0", "cat", "dort"],
        ["the", unusual_word, "barks"],
        ["a", "éléphant", "naps"],
    ]
    expected = [model.log_likelihood(sentence) for sentence in sentences]
    assert_allclose(model.log_likelihoods(sentences * 200), expected * 200, rtol=1e-12)


def test_word_feature_hashes_are_stable():
    known_words = word_features.build_known_word_table(
        ["walk", "Walk", "walks", "walked"], np.arange(4)
    )
    keys = word_features.compute_feature_keys(["Walks", "walk", "İ-99°", "", "大家"], known_words)
    assert zlib.crc32(str(keys.tolist()).encode()) == 2489063760


def test_unknown_symbol_raises_or_is_treated_as_missing(fraction_model):
    with pytest.raises(kk.InputError, match=r'position 1: 7 is not one .* unseen to "missing"'):
        fraction_model.log_likelihood([0, 7, 1])
    assert np.exp(fraction_model.log_likelihood([0, 7, 1], unseen="missing")) == pytest.approx(
        257 / 1024
    )


@pytest.mark.parametrize("options", [{}, {"order": 2}, {"pseudocounts": 1}])
def test_segmenter_with_minimal_training_gives_legal_tags(options):
    words = ["ab", "c", "def"]
    model = kk.fit("".join(words), labels=build_bmes_tags(words), **options).model
    rng = np.random.default_rng(0)
    for n in 1, 2, 3, 4, 5, 9, 20:
        for decode in model.viterbi, lambda x: model.posterior_decode(x, legal=True):
            assert is_legal(decode("".join(rng.choice(list("abcdefz"), n))).labels)


def test_bio_scheme_forbids_transitions_between_span_types():
    tags = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
    model = kk.fit(["Ann", "Lee", "in", "New", "York"], labels=tags).model
    assert model.states == ("B-LOC", "B-PER", "I-LOC", "I-PER", "O")
    assert_array_equal(model.transitions[:, 2:4] > 0, [[1, 0], [0, 1], [1, 0], [0, 1], [0, 0]])
    assert_array_equal(model.start > 0, [1, 1, 0, 0, 1])


def test_significantly_absent_transition_is_zero_unless_topology_is_explicit():
    states = np.tile([0, 0, 1, 1, 2, 2], 30)
    x = np.random.default_rng(0).normal(states)
    assert_array_equal(
        kk.fit(x, labels=states).model.transitions > 0, np.eye(3) + np.roll(np.eye(3), 1, 1)
    )
    assert kk.fit(x, labels=states, topology="full").model.transitions.all()


def test_partly_labelled_text_learns_words_from_context():
    x, labels = SENTENCES * 5 + [["the", "owl", "sleeps"]] * 5, TAGS * 5 + [[None] * 3] * 5
    emissions = kk.fit(x, labels=labels).model.emissions
    assert emissions.probabilities[:, emissions.symbols.index("owl")].argmax() == 1


def test_baum_welch_continues_from_tagger_with_unknown_words():
    model = kk.fit(SENTENCES, labels=TAGS, order=2).model
    x = [["the", "owl", "sleeps"], ["a", "dog", "hoots"]]
    fit = kk.baum_welch(model, x, max_iter=5, tol=None)
    assert fit.model.emissions.probabilities.all()
    assert np.diff(fit.history).min() > -1e-12
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x))


def test_label_column_follows_rows_and_is_ignored_in_decoding():
    frame = pd.DataFrame(
        {"s": [1, 2] * 3, "word": np.ravel(SENTENCES, "F"), "tag": np.ravel(TAGS, "F")}
    )
    model = kk.fit(frame, by="s", labels="tag").model
    assert (model.columns, model.label_column) == (("word",), "tag")
    assert_allclose(model.transitions, kk.fit(SENTENCES, labels=TAGS).model.transitions)
    assert model.viterbi(frame.assign(tag="VERB")).labels == frame["tag"].tolist()


def test_evaluation_separates_known_and_unknown_words():
    model = kk.fit(SENTENCES, labels=TAGS).model
    x = [["the", "owl", "barks"], ["a", "dog", "hoots"]]
    score = kk.evaluate(model, x, [["DET", "NOUN", None], ["DET", "NOUN", "ADV"]])
    assert (score.accuracy, score.known_accuracy, score.unseen_accuracy) == (0.8, 1, 0.5)
    assert score.names[-1] == "ADV"
    assert score.confusion.tolist() == [[2, 0, 0], [0, 2, 0], [0, 0, 0], [0, 0, 1]]


def test_english_tagging_accuracy_exceeds_tnt(shared_data_directory, tmp_path):
    words, tags = read_treebank(shared_data_directory / "en_ewt-ud-train.conllu.gz")
    kk.fit(words, labels=tags, order=2).model.save(tmp_path / "tagger.json")
    test_data = read_treebank(shared_data_directory / "en_ewt-ud-dev.conllu.gz")
    assert kk.evaluate(kk.load(tmp_path / "tagger.json"), *test_data).accuracy >= 0.93


@pytest.mark.parametrize("order", [1, 2])
def test_chinese_segmentation_is_legal_and_accurate(shared_data_directory, order):
    training_data, test_data = (
        read_treebank(shared_data_directory / f"zh_gsdsimp-ud-{part}.conllu.gz")[0]
        for part in ("dev", "test")
    )
    model = kk.fit(
        [list("".join(s)) for s in training_data],
        labels=list(map(build_bmes_tags, training_data)),
        order=order,
    ).model
    path = model.viterbi([list("".join(s)) for s in test_data])
    assert all(is_legal([model.states[k] for k in states]) for states in path.split())

    def find_spans(tags):
        ends = [i + 1 for i, tag in enumerate(tags) if tag in "ES"]
        return set(zip([0, *ends], ends, strict=False))

    predicted_spans, true_spans = (
        find_spans(path.labels),
        find_spans("".join(map(build_bmes_tags, test_data))),
    )
    assert 2 * len(predicted_spans & true_spans) / (len(predicted_spans) + len(true_spans)) >= 0.79


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [TAGS[0], ["DET"]]}, "sequence 1 has 3 steps, but 1 labels"),
        ({"labels": TAGS[0]}, "got 3 for 6 steps"),
        ({"labels": [[set(), None, None], TAGS[0]]}, "is empty"),
        ({"labels": TAGS, "n_states": 2}, "there are 3 different labels"),
        ({"labels": TAGS, "topology": np.eye(3)}, "from DET to NOUN, which topology forbids"),
        ({"labels": [[None] * 3] * 2}, "labels: no step has a label"),
    ],
)
def test_invalid_labels_raise_input_error(options, message):
    with pytest.raises(kk.InputError, match=message):
        kk.fit(SENTENCES, **options)


def test_label_outside_states_reports_position(fraction_model):
    with pytest.raises(kk.InputError, match='position 1: "B" is not one of the states'):
        fraction_model.viterbi([0, 1], labels=[0, "B"])


def test_evaluate_rejects_fit_and_suggests_model():
    fit = kk.fit(list("abab"), labels=list("xyxy"))
    with pytest.raises(kk.InputError, match=r"model: expected a kk\.HMM, such as a fit's \.model"):
        kk.evaluate(fit, list("ab"), list("xy"))
