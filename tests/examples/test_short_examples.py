import json
import re
from collections import Counter

import numpy as np
import pytest

import oarlock as ol
from examples import by_hand, common, experts, running_sum, sentence_rnn


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label} ([\d.e+-]*\d)", output)]


@pytest.fixture
def three_devices(monkeypatch):
    monkeypatch.setattr(ol, "connect", lambda: ol.Simulator(3))


def test_the_running_sum_goes_on_across_microbatches_and_calls(simulated, capsys):
    running_sum.main()
    calls = [line.split(" -> ") for line in capsys.readouterr().out.splitlines()]
    numbers = np.concatenate([json.loads(chunk) for chunk, _ in calls])
    sums = np.concatenate([json.loads(result) for _, result in calls])
    assert len(calls) == 3
    assert sums.tolist() == np.cumsum(numbers**2).tolist()


def test_the_graph_built_by_hand_counts_the_words_of_both_halves(simulated, capsys):
    by_hand.main()
    output = capsys.readouterr().out
    sentences, vocabulary = common.read_sentences(by_hand.WORDS)
    counts = Counter(vocabulary[word] for word in np.concatenate(sentences))
    assert "counts = Gather(left_counts, right_counts)" in output
    assert f"{len(counts):,} once merged" in output
    listed = [(word, int(count)) for count, word in re.findall(r"(?m)^ +(\d+) (\S+)$", output)]
    assert listed == counts.most_common(8)


def test_the_rnn_predicts_held_out_words_better_than_their_counts_do(
    simulated, capsys, monkeypatch
):
    monkeypatch.setattr(sentence_rnn, "WORDS", 100)
    sentence_rnn.main(epochs=2)
    by_counts, first, second = figures("perplexity", capsys.readouterr().out)
    assert second < min(first, 0.9 * by_counts)


def test_the_rnn_reads_each_sentence_as_it_would_alone_on_real_actors(actors):
    sentences = common.read_sentences(sentence_rnn.WORDS)[0][:5]
    params = sentence_rnn.initial_params(np.random.default_rng(0))
    pipe = ol.Pipeline(actors, sentence_rnn.predict, params, microbatches=2)
    scores = pipe(ol.LoDTensor.from_sequences(sentences))
    pipe.close()
    for sentence, found in zip(sentences, scores.sequences(), strict=True):
        alone = sentence_rnn.predict(params, ol.LoDTensor.from_sequences([sentence]))
        np.testing.assert_allclose(found, alone.data, atol=1e-5)


def test_the_experts_share_the_digits_and_read_them(three_devices, capsys):
    experts.main(steps=60)
    output = capsys.readouterr().out
    shares = [sum(map(int, row.split())) for row in re.findall(r"cpu:\d (.*)", output)]
    assert (len(shares), sum(shares)) == (3, 360)
    assert min(shares) > 50
    assert figures("accuracy", output)[0] > 90
