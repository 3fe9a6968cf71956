import json

import pytest

from orchestrator.redaction import (
    holds_hidden,
    override_without_secrets,
    redact,
    with_environment,
    without_secrets,
)


def test_credentials_are_hidden_and_the_rest_is_kept(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    values = {
        "uri": "postgresql://me:p@ss@db/mlflow",
        "path": "https://files.example/a.csv?signature=abc",
        "model": {"api_key": "k", "token": "hf_abcdefgh", "start_token": "<s>", "max_tokens": 9},
        "notes": "ask me@example.org: why?",
    }
    hidden = redact(values)
    assert hidden == without_secrets(values)
    assert hidden == values | {
        "uri": "postgresql://db/mlflow",
        "path": "https://files.example/a.csv?***",
        "model": values["model"] | {"api_key": "***", "token": "${oc.env:HF_TOKEN}"},
    }
    assert with_environment(hidden)["model"]["token"] == "hf_abcdefgh"


def test_a_stored_config_cannot_put_a_secret_into_an_address(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    address = "https://files.example/${oc.env:HF_TOKEN}"
    assert with_environment(address) == address


def test_a_credential_inside_an_override_is_hidden_and_noticed():
    typed = "hooks=[{_target_:mine.notify,api_key:abc,url:https://me:pw@chat.example/x?key=1}]"
    assert (
        override_without_secrets(typed)
        == "hooks=[{_target_:mine.notify,api_key:***,url:https://chat.example/x?***}]"
    )
    assert override_without_secrets("model.password=abc") == "model.password=***"
    assert override_without_secrets("task.class_weights={a:1,b:2}") == "task.class_weights={a:1,b:2}"
    assert holds_hidden([{"api_key": "***"}])
    assert not holds_hidden(["a *** b"])


@pytest.mark.parametrize(
    "password", ["a/b", "a@b", "a?b", "a#b", "/a", "a@b/c", "a/b@c?d#e:f", "a.b@c.d@e", "암/호"]
)
@pytest.mark.parametrize("place", ["db/mlflow", "db.example:5432/mlflow", "files.example", "[::1]:5000"])
def test_a_password_may_hold_any_sign(password, place):
    assert redact(f"see x://me:{password}@{place} now") == f"see x://{place} now"
    assert override_without_secrets(f"a='x://me@corp.example:{password}@{place}'") == f"a='x://{place}'"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://files.example:8000/icon@2x.png", None),
        ("https://files.example/@scope/a:b@c.csv", None),
        ("http://[::1]:8000/a@b", None),
        ("http://host:80 by me@example.org", None),
        ("https://me:pw@files.example/icon@2x.png", "https://files.example/icon@2x.png"),
        ("http://me:123/pw@host:5000", "http://host:5000"),
        ("https://files.example?from=me@example.org", "https://files.example?***"),
        ("a://u:p/1@one,b://u:p/2@two", "a://one,b://two"),
    ],
)
def test_an_at_sign_outside_a_password_is_kept(text, shown):
    assert redact(text) == redact(redact(text)) == (shown or text)


def test_json_stays_json():
    assert json.loads(redact(json.dumps(['a="http://h/x?key=1"']))) == ['a="http://h/x?***"']


def test_settings_are_hashed_as_stored_runs_were():
    kept = "https://me:a/b@files.example/x"
    assert without_secrets([kept, "https://me:a?b/c@h", "https://h?a@b"]) == [
        kept,
        "https://me:a?***",
        "https://b",
    ]
