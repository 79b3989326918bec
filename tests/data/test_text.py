import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cysinga as cs
from cysinga import data, layer, tensor

TEXT = "Où est la plume?\nElle n'est pas là, la plume.\n" * 4


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT, "utf-8")
    return tmp_path / "corpus.txt"


def test_targets_are_the_next_characters(corpus):
    text = data.load_text(corpus, 10, stride=3)
    (x, y), decode = text.train, text.preprocessing.decode
    assert text.class_names == sorted(set(TEXT))
    starts = range(0, len(TEXT) - 10, 3)
    assert [decode(row) for row in x] == [TEXT[n : n + 10] for n in starts]
    assert [decode(row) for row in y] == [TEXT[n + 1 : n + 11] for n in starts]


def test_words(corpus):
    words = data.load_text(corpus, 8, unit="word")
    assert words.preprocessing.decode(words.train[0][0]) == "Où est la plume ?\nElle n'est"
    with pytest.raises(ValueError, match="the word 'encre' is not in the vocabulary"):
        words.preprocessing.encode("la encre")
    with pytest.raises(IndexError, match="-1 is not an id"):
        words.preprocessing.decode([0, -1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_text_as_windows_saves_it(encoding, corpus):
    clean = data.load_text(corpus)
    corpus.write_text(TEXT, encoding, newline="\r\n")
    assert_array_equal(data.load_text(corpus).train, clean.train)


def test_other_encodings_are_asked_for(corpus):
    corpus.write_text("plain\n" + TEXT, "mac-roman")
    with pytest.raises(ValueError, match=r"corpus\.txt, line 2: the byte 0x9D is not UTF-8"):
        data.load_text(corpus)
    assert "ù" in data.load_text(corpus, encoding="mac-roman").class_names
    with pytest.raises(ValueError, match="a window of 999 needs 1000"):
        data.load_text(corpus, 999, encoding="mac-roman")


@pytest.mark.parametrize("stride", [1, 3, 8, 11])
def test_no_test_target_is_trained_on(stride, tmp_path):
    (tmp_path / "all.txt").write_text("".join(map(chr, range(1000, 1400))), "utf-8")
    text = data.load_text(tmp_path, 8, stride=stride).split(0.25)
    assert 0 < text.test[1].min() - text.train[1].max() <= stride


def test_the_vocabulary_travels_with_the_model(corpus, tmp_path):
    net = cs.FeedForwardNet([layer.Flatten()])
    net.preprocessing = data.load_text(corpus).preprocessing
    net.build((1, 4)).save(tmp_path / "model")
    loaded = cs.load(tmp_path / "model")
    ids = loaded(tensor.from_numpy(loaded.preprocessing.encode("plume")[None]))
    assert ids.dtype == np.int32
    assert net.preprocessing.decode(ids[0]) == "plume"


def test_a_folder_holds_out_the_parts_that_are_named_so(tmp_path):
    for role, text in [("train", "ab"), ("valid", "cd"), ("test", "ef")]:
        (tmp_path / f"ptb.{role}.txt").write_text(text * 3)
    corpus = data.load(tmp_path, window=4)
    parts = corpus.train, corpus.validation, corpus.test
    assert [corpus.preprocessing.decode(x.ravel()) for x, _ in parts] == ["abab", "cdcd", "efef"]


@pytest.mark.parametrize(("known", "given"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_may_be_composed_either_way(known, given):
    text = unicodedata.normalize(known, "smörgås på 한글")
    vocabulary = data.Vocabulary(tokens=sorted(set(text)))
    assert vocabulary.decode(vocabulary.encode(unicodedata.normalize(given, text))) == text
