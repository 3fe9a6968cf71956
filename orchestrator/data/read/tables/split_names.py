"""What the name of a file, a folder or an array says: its split, and whether it holds inputs or labels."""

import re
from collections.abc import Iterable

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_KOREAN_WORDS = {
    **dict.fromkeys(("학습", "훈련", "트레인", "트레이닝"), "train"),
    **dict.fromkeys(("검증", "밸리데이션"), "validation"),
    **dict.fromkeys(("테스트", "시험", "평가"), "test"),
}
# Written as part of the word, as in trainset and 학습용데이터.
_ENDING = re.compile("(?<=.)(set|data|용?(데이터|자료|이미지)?(셋|세트)?)$")
_INPUT_WORDS = {"x", "data", "image", "images", "imgs", "input", "inputs", "feature", "features"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "classes"}


def words_in(name: str) -> list[str]:
    return re.findall("t10k|[a-z]+|[가-힣]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(name: str) -> str | None:
    """The split that a name has a word for, unless it has words for several."""
    splits = {split_of_word(word) for word in words_in(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of_word(word: str) -> str | None:
    stem = _ENDING.sub("", word, count=1)
    return SPLIT_WORDS.get(stem) or _KOREAN_WORDS.get(stem)


def pair_arrays(array_names: Iterable[str]) -> tuple[dict[str, str | None], list[str]]:
    """Pairs names such as X_train and y_train, or train_images and train_labels.

    Returns:
        The name of each array of inputs with that of its labels or None, and the names that are neither.
    """
    groups: dict[tuple[str, ...], dict[bool, list[str]]] = {}
    for name in array_names:
        words = re.findall(r"t10k|[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
        rest = tuple(sorted(word for word in words if word not in _INPUT_WORDS | _LABEL_WORDS))
        is_labels = not _LABEL_WORDS.isdisjoint(words)
        groups.setdefault(rest, {False: [], True: []})[is_labels].append(name)
    pairs, others = dict[str, str | None](), list[str]()
    for rest, group in groups.items():
        inputs, labels = group[False], group[True]
        if len(inputs) == 1 and len(labels) <= 1 and (labels or split_in(" ".join(rest))):
            pairs[inputs[0]] = labels[0] if labels else None
        else:
            others += inputs + labels
    return pairs, others
