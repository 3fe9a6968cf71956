"""Every secret in these tests is made up."""

import ast

import pytest

from orchestrator.credentials.arguments import declared_aliases
from orchestrator.credentials.detection import masker, set_aliases
from orchestrator.redaction import hashed_form, override_without_secrets, redact

GITHUB = "ghp_" + "madeUp0" * 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("DB_PASSWORD", "fish"),
        ("self.apiKey", "abc"),
        ("--wandb-token", "short"),
        ("SMTP_PASS", "swordfish"),
        ("token", "hunter2hunter2"),
        ("TOKEN", "secret123"),
        ("VENDOR_KEY", "q8Zr1xW0pL5v"),
        ("anything", GITHUB),
        ("", "sk-" + "madeUp01" * 4),
        ("Authorization", "Bearer madeup123456"),
        ("hook", "https://hooks.slack.com/services/T000/B000/madeUpMadeUp"),
        ("database", "postgresql://me:fish@db.example/rows"),
        ("dsn", "host=db.example password=fish42 port=5432"),
        ("link", "https://files.example/a.csv?id=3&sig=abcdef"),
    ],
)
def test_a_secret_is_told_by_its_name_or_by_its_value(name, text):
    assert masker()(name, text) != text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("TOKEN", "word"),
        ("token", "character"),
        ("token", "word2vec"),
        ("token", "음절단위로나누기"),
        ("PAD_TOKEN", "<pad>"),
        ("token", "<|endoftext|>"),
        ("tokenizer", "bert-base-uncased"),
        ("token_pattern", r"(?u)\b\w\w+\b"),
        ("key", "val_accuracy"),
        ("BACKBONE_KEY", "resnet101"),
        ("key", "MobileNetV3Small"),
        ("password_file", "passwords"),
        ("credentials", "service-account.json"),
        ("api_key", ""),
        ("api_key", "OPENAI_API_KEY"),
        ("revision", "0123456789abcdef" * 2),
        ("url", "https://files.example:8000/get?id=1AbC2dEf3GhI&key=train"),
        ("template", "postgresql://{user}:{password}@db.example/rows"),
        ("help", "pass --api-key again"),
    ],
)
def test_ordinary_settings_are_no_secrets(name, text):
    assert masker()(name, text) == text


def test_a_value_from_the_environment_is_a_secret_under_any_name(monkeypatch):
    monkeypatch.setenv("VENDOR_KEY", "madeUPvalue731")
    monkeypatch.setenv("VENDOR", "q8Zr1xW0pL5vN3bK")
    monkeypatch.setenv("TOKEN", "character")
    monkeypatch.setenv("BACKBONE", "EfficientNetV2B0")
    values = {"a": "madeUPvalue731", "b": "q8Zr1xW0pL5vN3bK", "c": "character", "d": "EfficientNetV2B0"}
    assert redact(values) == values | {"a": "${oc.env:VENDOR_KEY}", "b": "${oc.env:VENDOR}"}


def test_a_secret_that_was_met_once_is_hidden_in_any_text():
    redact({"api_key": "madeup-4711", "password": "training"})
    assert redact("training failed for madeup-4711") == "training failed for ***"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("-p fish --lr 3", "-p *** --lr 3"),
        ("-pfish", "-p***"),
        ("--pass='red fish'", "--pass=***"),
        ("--vendor q8Zr1xW0pL5v", "--vendor ***"),
        ("db.password=fish", "db.password=***"),
        ("--token word --pad-token '<pad>'", "--token word --pad-token '<pad>'"),
    ],
)
def test_a_scripts_arguments_are_judged_by_all_their_names(typed, stored):
    source = "p.add_argument('-p', '--password'); p.add_argument('--vendor', default=os.getenv('VENDOR_KEY'))"
    set_aliases(declared_aliases((ast.parse(source),)))
    assert redact({"arguments": typed}) == {"arguments": stored}
    assert hashed_form({"arguments": typed}) == hashed_form({"arguments": stored})
    quoted = typed.replace("'", "\\'")
    assert override_without_secrets(f"script.arguments='{quoted}'").replace("\\", "") == (
        f"script.arguments='{stored}'"
    )


def test_words_under_the_name_token_make_other_runs_and_renewed_secrets_do_not():
    assert hashed_form({"TOKEN": "word"}) != hashed_form({"TOKEN": "character"})
    assert hashed_form({"TOKEN": GITHUB}) == hashed_form({"TOKEN": "q8Zr1xW0pL5v"})
