"""A store that cannot be used gets one message with its fix, and stays as it was."""

import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.analysis.doctor import check_store
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder

DATABASE = Path("mlflow.db")
OLDER_REVISION = "bf29a5ff90ea"
STORE_COMMANDS = [
    "+experiment=digits",
    "resume last",
    "fork last",
    "runs --json",
    "compare last",
    "ui",
    "clean",
    "predict last rows.csv",
    "chat last",
    "evaluate last",
    "export last exported",
    "diagnose last",
]


def execute(statement):
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        connection.execute(statement)


def with_revision(revision):
    open_store()
    execute(f"UPDATE alembic_version SET version_num = '{revision}'")


def cut_short():
    open_store()
    DATABASE.write_bytes(DATABASE.read_bytes()[:10_000])


UNUSABLE = {
    "older": (lambda: with_revision(OLDER_REVISION), "older MLflow", "mlflow db upgrade sqlite:///"),
    "newer": (lambda: with_revision("0123456789ab"), "newer MLflow", "pip install --upgrade mlflow"),
    "text": (lambda: DATABASE.write_text("no database\n" * 99), "not a database", "Move it away"),
    "another program's": (
        lambda: execute("CREATE TABLE alembic_version AS SELECT 'v3' AS version_num"),
        "not an MLflow store",
        "Move it away",
    ),
    "cut short": (cut_short, "malformed", "backup"),
    "folder": (DATABASE.mkdir, "unable to open", "that it is a file"),
}


@pytest.mark.parametrize(("make", "cause", "fix"), UNUSABLE.values(), ids=UNUSABLE)
def test_every_command_refuses_an_unusable_store_alike(cli, make, cause, fix):
    make()
    modified = DATABASE.stat().st_mtime_ns
    check = check_store(None)
    assert cause in check.message
    assert fix in check.fix
    for command in STORE_COMMANDS:
        done = cli(*command.split())
        assert (done.returncode, done.stdout) == (2, ""), command
        assert done.stderr == f"error: {check.message}\n{check.fix}\n"
    assert DATABASE.stat().st_mtime_ns == modified


@pytest.mark.slow
def test_the_advised_command_makes_an_older_store_usable(cli):
    import sqlalchemy
    from alembic import command
    from mlflow.store.db import utils

    engine = sqlalchemy.create_engine(uri := f"sqlite:///{DATABASE.resolve()}")
    utils.InitialBase.metadata.create_all(engine)
    config = utils._get_alembic_config(uri)
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, OLDER_REVISION)
    engine.dispose()

    advice = cli("runs").stderr.partition("then run: ")[2]
    subprocess.run([sys.executable, "-m", *shlex.split(advice)], check=True)
    with Recorder.create(open_store(), "x", "upgraded", {}):
        pass
    assert "upgraded" in cli("runs").stdout


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("localhost:5000", "Did you mean http://localhost:5000?"),
        ("sqlite://runs.db", "Write sqlite:///runs.db for a path from this folder"),
        ("sqlite+nodriver:///runs.db", "Cannot open the MLflow store"),
        ("rows.csv", "Cannot write"),
    ],
)
def test_a_mistaken_address_gets_one_message(cli, workdir, uri, message):
    (workdir / "rows.csv").write_text("a,b\n", "utf-8")
    done = cli("+experiment=digits", f"tracking.uri={uri}")
    assert done.returncode == 2
    assert message in done.stderr
