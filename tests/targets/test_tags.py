import json
import random

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.prepare import prepare
from orchestrator.tasks.tags import Entities
from tests.targets.used import picture, served, trained

TAGS = ["+experiment=text", "data.target_kind=tags", "data.vocabulary_size=300"]
PHRASES = [
    [("김철수", "B-PER")],
    [("Ada", "B-PER"), ("Lovelace", "I-PER")],
    [("서울특별시", "B-LOC"), ("종로구", "I-LOC")],
    *([(word, "O")] for word in ("에서", "met", "#", '"', "😀")),
]


def sentences(count=200):
    numbers = random.Random(0)
    return [
        [pair for phrase in numbers.choices(PHRASES, k=numbers.randint(1, 6)) for pair in phrase]
        for _ in range(count)
    ]


def write_conll(workdir, line="{word} X {tag}", start="-DOCSTART- -X- O\n\n", name="train.txt"):
    blocks = (
        "\n".join(line.format(at=at, word=word, tag=tag) for at, (word, tag) in enumerate(pairs, 1))
        for pairs in sentences()
    )
    (workdir / name).write_text(start + "\n\n".join(blocks), "utf-8")
    return f"data.path={name}"


def spans(tags):
    found = []
    for at, tag in enumerate(tags):
        if tag[0] == "I" and found and found[-1][0] == tag[2:] and found[-1][2] == at - 1:
            found[-1][2] = at
        elif tag != "O":
            found.append([tag[2:], at, at])
    return set(map(tuple, found))


def entity_counts(predicted, true):
    pairs = [(spans(ours), spans(theirs)) for ours, theirs in zip(predicted, true, strict=True)]
    return [sum(len(a & b) for a, b in pairs), sum(len(a) for a, _ in pairs), sum(len(b) for _, b in pairs)]


def counted(names, predicted, true):
    flat = [tf.constant([names.index(tag) for row in rows for tag in row]) for rows in (predicted, true)]
    first = tf.constant([at == 0 for row in true for at in range(len(row))])
    return list(map(int, Entities(names).counts(*flat, first)))


def test_entities_are_counted_as_by_a_direct_reading():
    names, numbers = ["B-A", "B-B", "I-A", "I-B", "O"], random.Random(0)
    true = [numbers.choices(names, k=numbers.randint(1, 6)) for _ in range(300)]
    predicted = [[tag if numbers.random() < 0.8 else numbers.choice(names) for tag in row] for row in true]
    assert counted(names, predicted, true) == entity_counts(predicted, true)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("S-A S-A B-A E-A I-A O", 4),
        ("PER_B PER_I - PER_B PER_B", 3),
        ("PER PER O LOC", 2),
        ("NOUN NOUN VERB", 3),
    ],
)
def test_other_schemes_of_tags_are_read(tags, entities):
    assert counted(sorted(set(tags.split())), [tags.split()], [tags.split()]) == [entities] * 3


@pytest.mark.parametrize("form", ["conll", "numbered", "universal", "lists", "text"])
def test_each_tag_stands_at_the_first_subword_of_its_word(workdir, form):
    rows = [
        {"id": at, "tokens": [w for w, _ in pairs], "ner": [t for _, t in pairs]}
        for at, pairs in enumerate(sentences())
    ]
    (workdir / "lists.jsonl").write_text("\n".join(map(json.dumps, rows)))
    texts = ({"문장": " ".join(row["tokens"]), "ner": " ".join(row["ner"])} for row in rows)
    (workdir / "text.jsonl").write_text("\n".join(map(json.dumps, texts)))
    path = {
        "conll": write_conll(workdir),
        "numbered": write_conll(workdir, "{at}\t{word}\t{tag}", "## about\tthis\tfile\n", "a.tsv"),
        "universal": write_conll(
            workdir, "{at}\t{word}\t_\t{tag}" + "\t_" * 6, "# a = b\n1-2" + "\t_" * 9 + "\n", "a.conllu"
        ),
    }.get(form, f"data.path={form}.jsonl")
    dataset = prepare(compose([*TAGS, path, "data.target=ner", "data.validation_fraction=0"]).data)
    preprocessor, batch = dataset.preprocessor, dataset.splits["train"].take(np.arange(200))
    assert (batch["words_0"] > 0).sum() > 1.2 * (batch["target"] > 0).sum()
    for pairs, ids, tags in zip(sentences(), batch["words_0"], batch["target"], strict=True):
        words = preprocessor.decode_text(np.split(ids, np.flatnonzero(tags)[1:]))
        assert list(zip(words, np.array(preprocessor.classes)[tags[tags > 0] - 1], strict=True)) == pairs


def test_bad_sentences_are_named_with_their_line(workdir, cli):
    rows = [{"words": ["a", "b"], "tags": ["O", "B-X"]}] * 5 + [
        {"words": ["a", "b", "c"], "tags": ["O", "O"]}
    ]
    (workdir / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (workdir / "rows.conll").write_text("a O\nb O\n\nc O\nd\n\ne B-X\n")
    for overrides, message in [
        (["data.path=rows.jsonl", "data.target=tags"], "line 6: tags has 2 tags for the 3 words"),
        (["data.path=rows.conll"], "line 5: expected 2 fields"),
        ([write_conll(workdir), "data.max_tokens=3"], "more than data.max_tokens=3"),
    ]:
        done = cli("prepare", *TAGS, *overrides)
        assert done.returncode == 2
        assert message in done.stderr


@pytest.mark.slow
def test_a_conll_file_gives_a_tag_for_each_word(workdir, cli):
    model, _ = trained(
        *TAGS,
        write_conll(workdir),
        "model.width=16",
        "model.depth=3",
        "trainer.batch_size=32",
        "trainer.epochs=3",
    )
    words, true = ([[pair[side] for pair in pairs] for pairs in sentences()] for side in (0, 1))
    predicted = list(model.predict({"words": words})["prediction"])
    right, found, wanted = entity_counts(predicted, true)
    assert model.evaluate("train.txt")["f1"] == pytest.approx(2 * right / (found + wanted))
    assert right / wanted > 0.5
    assert [
        row["prediction"] for row in json.loads(cli("predict", model.run_id, "train.txt", "--json").stdout)
    ] == predicted
    assert list(model.predict([" ".join(words[1])])["prediction"]) == [predicted[1]]
    assert list(map(len, model.predict({"words": [["New York", "", "▁", "한"], []]})["prediction"])) == [4, 0]
    assert list(served(model, {"words": [words[1]]}).prediction) == [predicted[1]]
    assert "words" in picture(workdir, "confusion_matrix.svg")
