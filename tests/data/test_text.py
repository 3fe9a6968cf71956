import io
import random
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece

from orchestrator.data.columns import words
from orchestrator.data.columns.text import count_words, train_tokenizer
from orchestrator.data.fields import END, PAD, START, UNKNOWN
from tests.data.preparing import csv_text, everything, prepared, refusal, texts, write

SENTENCES = [
    "오늘 날씨 좋네요 ㅋㅋ",
    "Ｆull-width ① stays",
    "café au lait?",
    "今日は良い天気ですね",
    "001 null None",
]
PAIRS = {
    "inputs": ["q"],
    "input_kind": "text",
    "target": "a",
    "target_kind": "text",
    "validation_fraction": 0,
}


def pairs_file(sentences=SENTENCES):
    return write("a.csv", csv_text([("q", "a"), *zip(sentences, reversed(sentences), strict=True)]))


def rows_of(ids):
    return [row.tolist() for row in np.split(ids.values, ids.offsets[1:-1])]


def test_decoding_gives_text_back_as_written_also_with_letters_that_training_lacked():
    dataset = prepared(pairs_file(), **PAIRS)
    assert texts(dataset) == SENTENCES and texts(dataset, "target") == SENTENCES[::-1]
    preprocessor = dataset.preprocessor
    ids = everything(preprocessor.encode(["뷁 🙂 ǅ"]))["text_0"][0].tolist()
    assert UNKNOWN not in ids
    assert preprocessor.decode_text([[START, *ids, END, *ids, PAD]]) == ["뷁 🙂 ǅ"]


@pytest.mark.parametrize(("slot_bits", "most_words"), [(21, 10**6), (3, 10**6), (8, 50)])
def test_ids_equal_plain_sentencepiece_however_full_the_word_memory_is(monkeypatch, slot_bits, most_words):
    monkeypatch.setattr(words, "FIRST_SLOTS", 4)
    monkeypatch.setattr(words, "MOST_SLOTS", 2**slot_bits)
    monkeypatch.setattr(words, "BLOCK_WORDS", 100)
    monkeypatch.setattr(words, "MOST_WORDS", most_words)
    chance = random.Random(slot_bits)
    stems = ["".join(chance.choices("가나다라ab.1_", k=chance.randint(1, 9))) for _ in range(300)]
    stems += ["sixteen-bytes-ab" + ending for ending in ("", "a", "b")] + ["", ""]
    sentences = [" ".join(chance.choices(stems, k=chance.randint(0, 9))) for _ in range(900)]
    trained = train_tokenizer([count_words(pa.array(sentences[:100], pa.large_string()))], 400)
    plain = sentencepiece.SentencePieceProcessor(model_proto=trained.model)
    decomposed = pa.array([unicodedata.normalize("NFD", text) for text in sentences], pa.large_string())
    for column in (pa.array(sentences, pa.large_string()), decomposed):
        for start in range(0, 900, 100):
            rows = slice(start, start + 100)
            assert rows_of(trained.encode(column[rows])) == plain.encode(sentences[rows])


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_words_keep_their_ids_whatever_their_number_and_whatever_stands_between_them(dtype):
    def ids_of(word):
        return [] if word == b"none" else [200 * byte for byte in word]

    memory = words.WordMemory(lambda new: list(map(ids_of, new)), dtype)
    chance = random.Random(0)
    parts = ["a", "b", "가", "none", "0123456789", " ", " ", "\t", "\0", "\r\n"]
    for rows in (0, 1, 1, 2, 3, *[40] * 20):
        lines = ["".join(chance.choices(parts, k=chance.randint(0, 8))) for _ in range(rows)]
        ids = memory.encode(pa.array(["left out", *lines], pa.large_string())[1:])
        expected = [
            [each for word in re.split(rb"[\0- ]", line.encode()) for each in ids_of(word)] for line in lines
        ]
        assert ids.values.dtype == dtype and len(ids) == rows and rows_of(ids)[:rows] == expected


def test_the_vocabulary_comes_from_the_training_rows_alone():
    write("dev.csv", "q,a\n" + "zebra zebra,zebra\n" * 50)
    with_validation = prepared(pairs_file(), validation_path="dev.csv", **PAIRS).preprocessor.tokenizer
    assert with_validation == prepared(pairs_file(), **PAIRS).preprocessor.tokenizer


def test_vocabulary_size_holds_even_with_more_letters_than_it_has_room_for():
    sentences = [f"{chr(0xAC00 + index)}{chr(0xB000 + index)} 단어" for index in range(500)]
    dataset = prepared(pairs_file(sentences), vocabulary_size=320, **PAIRS)
    assert dataset.preprocessor.fields["text_0"].sizes == (320,)
    assert texts(dataset) == sentences


def test_long_rows_are_cut_and_counted(capsys):
    dataset = prepared(pairs_file(["a b", "a b " * 3, "a b " * 5000]), max_tokens=4, **PAIRS)
    assert texts(dataset) == ["a b", "a b a b", "a b a b"]
    assert "In 2 rows, q has more than 4 tokens" in capsys.readouterr().err


def test_an_empty_input_is_a_row_of_padding_and_an_empty_answer_is_a_bad_row():
    rows = prepared(write("a.csv", "q,a\n,yes\nwhy,no\n"), **PAIRS).splits["train"]
    assert rows.take(np.array([0]))["text_0"].tolist() == [[PAD]]
    assert rows.take(np.array([0, 1]), {"text_0": 7})["text_0"].shape == (2, 7)
    assert "line 3: the target a is missing" in refusal(write("b.csv", "q,a\nhi,yes\nwhy, \n"), **PAIRS)


def test_a_supplied_model_keeps_its_pieces_under_our_special_ids():
    sentences, model = ["the quick brown fox", "jumps over the lazy dog"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=31,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    write("own.model", model.getvalue())
    dataset = prepared(pairs_file(sentences), tokenizer="own.model", **PAIRS)
    plain = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    # That model has no padding piece, so every other piece moves up by one.
    expected = [piece + 1 for piece in plain.encode(sentences[1])]
    assert everything(dataset.splits["train"])["text_0"][1].tolist() == expected
    assert texts(dataset) == sentences
    assert "not a SentencePiece model" in refusal("a.csv", tokenizer="a.csv", **PAIRS)


def test_one_of_our_own_models_supplied_again_is_the_same_tokenizer():
    first = prepared(pairs_file(), **PAIRS)
    again = prepared(pairs_file(["other text"]), tokenizer=str(first.folder / "tokenizer.model"), **PAIRS)
    assert again.preprocessor.tokenizer == first.preprocessor.tokenizer


def test_the_dialogue_package_is_read_in_the_chosen_language():
    settings = {**PAIRS, "source": "dialogue", "inputs": ["question"], "target": "answer"}
    assert "안녕하세요" in texts(prepared(language="korean", **settings))
    assert "Did you mean english?" in refusal(language="englsh", **settings)
