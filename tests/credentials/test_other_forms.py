"""Connection strings, Korean names, logins and odd addresses. Every secret in these tests is made up."""

import json

import pytest

from orchestrator.credentials.detection import masker
from orchestrator.credentials.stored_files import stored_modules, stored_yaml
from orchestrator.redaction import hashed_form, holds_hidden, override_without_secrets, redact


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ("Driver={SQL Server};Server=db;Uid=me;Pwd=@;Encrypt=yes", "red$fish%4"),
        ("DSN=rows;PWD=@", "{red;fi}}sh}"),
        ("PWD=@;UID=me", "fish"),
        ("Data Source=db; User ID=me; Password=@;", "red fish"),
        (";PWD=@", "fish"),
        ("host=db password=@ dbname=rows", "fish"),
        ("host=db password=@ dbname=rows", "red(fish),4"),
        ("dbname=rows password = @", "'red fish'"),
        ("jdbc:sqlserver://db:1433;user=me;password=@;encrypt=true", "fish"),
        ("AccountName=me;AccountKey=@;EndpointSuffix=example", "bWFkZSB1cA+/=="),
    ],
)
def test_a_connection_string_loses_its_password_and_nothing_else(form, password):
    text = form.replace("@", password)
    shown = form.replace("@", "***")
    assert masker()("", text) == redact(text) == redact(shown) == shown
    assert json.loads(redact(json.dumps([text, "next"]))) == [shown, "next"]
    assert hashed_form(text) == hashed_form(form.replace("@", "renewed"))


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:red fish@db/rows",
        "https://me:red fish 4@db/rows",
        "mysql+pymysql://me:123/fish@db/rows",
        "postgresql://me:123?fish@db/rows",
        "redis://me:123#fish@db/rows",
        "mongodb://me:red@a.b/fish@db/rows",
    ],
)
def test_a_password_that_is_not_percent_encoded_is_hidden(address):
    scheme = address.partition(":")[0]
    assert redact(address) == hashed_form(address) == f"{scheme}://db/rows"
    assert masker()("", address) == f"{scheme}://me:***@db/rows"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("토큰", "형태소"),
        ("패딩_토큰", "<pad>"),
        ("암호화폐", "bitcoin"),
        ("비밀번호_파일", "passwords"),
        ("정렬키", "val_loss"),
        ("비밀번호", "설정에서 바꿀 수 있습니다"),
        ("", "DSN=rows;UID={user};PWD={password}"),
        ("", "host=%s password=%s"),
        ("", "connect(host=host, password=password)"),
        ("", "LANG=C;PWD=/home/me"),
        ("", "postgresql://db:5432/rows?user=me@corp.example"),
        ("", "http://localhost:8000, or ask me@example.org"),
        ("", "s3://bucket: denied for me@example.org"),
    ],
)
def test_what_only_resembles_a_secret_is_kept(name, text):
    assert masker()(name, text) == text


@pytest.mark.parametrize(
    "source",
    [
        '비밀번호 = "fish"',
        'DB_비번 = "fish"',
        '관리자암호 = "fish"',
        '설정 = {"공공데이터_서비스키": "fish"}',
        'API키 = "fish"',
        '토큰 = "q8Zr1fish0pL5v"',
        'LOGIN = ("me@example.org", "fish")',
        '계정 = ["me", "fish"]',
        'MAIL = ("me@example.org", "fish wxyz abcd qrst")',
        'options = dict(auth=("me", "fish"))',
        'MAIL = ("me", "fish")\ndef send(server): server.login(*MAIL)',
        'WORD = "fish"\ndef send(server): server.login("me", WORD)',
        'ADDRESS = "jdbc:oracle:thin:me/fish@db:1521:rows"',
    ],
)
def test_stored_code_lacks_the_secret_and_finds_it_again(workdir, source):
    (workdir / "mine.py").write_text(source, "utf-8")
    stored = stored_modules({"mine.py": workdir / "mine.py"})["mine.py"]
    assert b"fish" not in stored
    namespace = {}
    exec(stored, namespace)
    assert "fish" in repr(namespace)


def test_a_login_in_settings_loses_its_password(workdir):
    assert redact({"LOGIN": ("me", "fish")}) == {"LOGIN": ("me", "***")}
    assert redact({"arguments": "--비밀번호 fish --토큰 형태소"}).get("arguments").count("***") == 1
    override = override_without_secrets("script.set.LOGIN=[me,fish]")
    assert override == "script.set.LOGIN=[me,***]"
    assert holds_hidden(override)
    (workdir / "mail.yaml").write_text("login: [me, fish]")
    assert b"fish" not in stored_yaml(workdir / "mail.yaml")


def test_other_pairs_are_kept():
    pairs = {
        "recipients": ["me@example.org", "you@example.org"],
        "example": ["me@example.org", "spam"],
        "계정": ["매출", "비용"],
        "token": ["word", "character"],
    }
    assert redact(pairs) == hashed_form(pairs) == pairs
