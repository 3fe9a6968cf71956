"""Secrets from files, and texts that a callback builds from secrets. All of them are made up."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.credentials import detection
from orchestrator.credentials.read_files import watch_reads
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.redaction import hashed_form, redact

BOT = "123456789:AA" + "madeUp0" * 5


def read(name, content):
    watch_reads()
    Path(name).write_text(content, "utf-8")
    return Path(name).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("token.txt", "madeup4711\n"),
        ("chat.key", "madeup4711x9"),
        ("비밀번호.txt", "madeup4711"),
        ("settings.yaml", "db:\n  password: madeup4711\n"),
        ("settings.json", '{"servers": [{"api_key": "madeup4711"}]}'),
        ("settings.toml", '[db]\npassword = "madeup4711"  # ours\n'),
        ("settings.ini", "[db]\npassword: madeup4711\n"),
        (".env", "export DB_PASSWORD=madeup4711\n"),
    ],
)
def test_a_secret_in_a_file_that_was_read_is_hidden_under_any_name(workdir, name, content):
    read(name, content)
    (secret,) = detection.remembered()
    assert secret.startswith("madeup4711")
    assert redact({"user": secret}) == {"user": "***"}
    assert hashed_form({"user": secret}) == {"user": secret}


def test_the_other_contents_of_files_stay_visible(workdir):
    read("settings.yaml", "token: character\npad_token: <pad>\nmodel: bert-base-uncased\n")
    read("revision.txt", "0123456789abcdef" * 2)
    read("rows.json", '[{"key": "q8Zr1xW0pL5v"}]')
    read("broken.json", "{")
    assert not detection.from_files()


def test_a_plain_word_from_a_file_is_hidden_as_a_default_only(workdir):
    read("settings.yaml", "password: training")
    params = {"script.args.user": "training", "phase": "training"}
    assert redact(params) == params | {"script.args.user": "***"}


def restored(saved, change, resumed):
    state = PythonState({"notify": saved})
    change(saved)
    changes = state.changes()
    assert "madeup" not in repr(changes).lower()
    return PythonState({"notify": resumed}).restore(changes)


def test_an_unchanged_text_is_not_stored():
    resumed = SimpleNamespace(phrase="renewed", stage="first")
    saved = SimpleNamespace(phrase="madeup", stage="first")
    assert restored(saved, lambda each: setattr(each, "stage", "second"), resumed) == []
    assert vars(resumed) == {"phrase": "renewed", "stage": "second"}


@pytest.mark.parametrize("secret", [BOT, "madeUp7Hq2LmX9pQ4vB8"])
def test_addresses_are_restored_with_the_live_secret(secret):
    def send(notify):
        notify.sent += [f"https://chat.example/bot{notify.bot}/send?text={epoch}" for epoch in range(2)]

    resumed = SimpleNamespace(bot=secret + "9", sent=[])
    assert restored(SimpleNamespace(bot=secret, sent=[]), send, resumed) == []
    assert resumed.sent == [f"https://chat.example/bot{secret}9/send?text={epoch}" for epoch in range(2)]


def test_a_secret_that_was_read_during_the_call_is_read_again(workdir):
    def log_in(notify):
        notify.line = read("token.txt", "madeup4711\n")

    resumed = SimpleNamespace()
    assert restored(SimpleNamespace(), log_in, resumed) == []
    assert resumed.line == "madeup4711\n"


def test_a_text_with_a_second_secret_that_has_no_source_is_not_stored():
    def send(notify):
        notify.sent.append(f"https://me:madeup@chat.example/bot{BOT}")

    (lost,) = restored(SimpleNamespace(bot=BOT, sent=[]), send, SimpleNamespace(bot=BOT, sent=[]))
    assert lost == "notify.sent (which held a secret)"
