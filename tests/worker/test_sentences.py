import random
from itertools import pairwise

import pytest

from omnistage.sentences import LONGEST, Sentences

PIECES = [*"ab .!?\n*_`#|[]()。,1", "Dr.", "3.14", "```", "word", " ", " ", "e.g.", "- ", "x" * 120]


def split(*chunks):
    sentences = Sentences()
    return [*(sentence for chunk in chunks for sentence in sentences.feed(chunk)), *sentences.finish()]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("One. Two! Three? Four", ["One.", "Two!", "Three?", "Four"]),
        ("Dr. Lee paid 3.50 at 5 p.m. today. Good.", ["Dr. Lee paid 3.50 at 5 p.m. today.", "Good."]),
        (
            "J. R. Smith came, e.g. by bus. So did I. Yes",
            ["J. R. Smith came, e.g. by bus.", "So did I.", "Yes"],
        ),
        ("How many? 42. It's Al's. Yes", ["How many?", "42.", "It's Al's.", "Yes"]),
        ('He said "Go." She went.', ['He said "Go."', "She went."]),
        ("你好。再见。", ["你好。", "再见。"]),
        ("Steps:\n1. Mix.\n2. Bake", ["Steps:", "1. Mix.", "2. Bake"]),
        ("Dial *67, [[a]]\0b", ["Dial *67, a b"]),
        (" ... \n\n", []),
        (
            "Well, if you leave before six, as most do, you pay 1,000 less. After six in the evening, more.",
            [
                "Well, if you leave before six,",
                "as most do, you pay 1,000 less.",
                "After six in the evening, more.",
            ],
        ),
    ],
)
def test_text_becomes_sentences(text, sentences):
    assert split(text) == sentences


def test_a_sentence_comes_as_soon_as_it_is_whole():
    sentences = Sentences()
    assert list(sentences.feed("It is 3.")) == []
    assert list(sentences.feed("5 km. The")) == ["It is 3.5 km."]


@pytest.mark.parametrize("seed", range(5))
def test_sentences_do_not_depend_on_the_chunks(seed):
    chance = random.Random(seed)
    for _ in range(100):
        text = "".join(chance.choices(PIECES, k=80))
        cuts = [0, *sorted(chance.choices(range(len(text)), k=20)), len(text)]
        assert split(*(text[start:end] for start, end in pairwise(cuts))) == split(text), text


@pytest.mark.parametrize("seed", range(5))
def test_endless_text_is_cut_between_words_and_none_is_lost(seed):
    chance = random.Random(seed)
    words = ["x" * chance.randint(1, 30) + chance.choice(["", "", ","]) for _ in range(500)]
    sentences = split(" ".join(words))
    assert max(map(len, sentences)) <= LONGEST
    assert " ".join(sentences).split() == words


def test_an_endless_word_is_cut_too():
    assert split("x" * (2 * LONGEST + 1)) == ["x" * LONGEST, "x" * LONGEST, "x"]
