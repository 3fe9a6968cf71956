"""What the name of a file, a folder or an array says: its split, and whether it holds inputs or labels."""

import re
from collections.abc import Callable, Iterable

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "dev": "validation",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
_KOREAN_WORDS = {
    "학습": "train",
    "훈련": "train",
    "트레인": "train",
    "트레이닝": "train",
    "검증": "validation",
    "밸리데이션": "validation",
    "테스트": "test",
    "시험": "test",
    "평가": "test",
}
# Written as part of the word, as in trainset and 학습용데이터.
_ENDING = re.compile("(?<=.)(set|data|용?(데이터|자료|이미지)?(셋|세트)?)$")
_INPUT_WORDS = {"x", "data", "image", "images", "imgs", "input", "inputs", "feature", "features"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "classes"}


def words_in(name: str, word: str = "t10k|[a-z]+|[가-힣]+") -> list[str]:
    """Return the matches of `word` in lower case. A capital after a small letter starts a word."""
    return re.findall(word, re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _split_of_word(word: str) -> str | None:
    stem = _ENDING.sub("", word, count=1)
    return SPLIT_WORDS.get(stem) or _KOREAN_WORDS.get(stem)


def split_in(name: str, split_of: Callable[[str], str | None] = _split_of_word) -> str | None:
    """Return the split that a name has a word for, unless it has words for several."""
    splits = set(map(split_of, words_in(name))) - {None}
    if len(splits) == 1:
        return splits.pop()
    return None


def pair_arrays(array_names: Iterable[str]) -> tuple[dict[str, str | None], list[str]]:
    """Pair names such as X_train and y_train, or train_images and train_labels.

    Returns:
        The name of each array of inputs with that of its labels or None, and the names that are neither.
    """
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for name in array_names:
        words = words_in(name, r"t10k|[^\W\d_]+|\d+")
        rest = " ".join(sorted(word for word in words if word not in _INPUT_WORDS | _LABEL_WORDS))
        inputs, labels = groups.setdefault(rest, ([], []))
        if _LABEL_WORDS.isdisjoint(words):
            inputs.append(name)
        else:
            labels.append(name)
    pairs = {}
    others = []
    for rest, (inputs, labels) in groups.items():
        if len(inputs) == 1 and len(labels) <= 1 and (labels or split_in(rest)):
            pairs[inputs[0]] = next(iter(labels), None)
        else:
            others += inputs + labels
    return pairs, others
