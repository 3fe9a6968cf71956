import socket
import subprocess
import sys

import psutil
import pytest


def test_ui_refuses_a_folder_with_no_runs_and_leaves_it_empty(cli, workdir):
    result = cli("ui")

    assert result.returncode == 2
    assert "no runs" in result.stderr
    assert list(workdir.iterdir()) == []


def test_ui_refuses_a_port_that_is_taken(cli, store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("ui", "--port", taken.getsockname()[1])

    assert result.returncode == 2
    assert "in use" in result.stderr


@pytest.mark.slow
def test_in_a_browser_the_ui_opens_on_the_runs_and_shows_how_to_use_one(cli, store, browser_page):
    assert cli("+experiment=digits", "trainer.epochs=1", "run_name=첫 실행").returncode == 0
    page = browser_page
    command = [sys.executable, "-m", "orchestrator", "ui", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as ui:
        try:
            address = ui.stdout.readline().strip()
            family = psutil.Process(ui.pid).children(recursive=True)
            hosts = {found.laddr.ip for process in family for found in process.net_connections()}
            assert hosts == {"127.0.0.1"}

            page.goto(address)
            page.get_by_role("link", name="첫 실행").click()
            page.get_by_text("orchestrator resume").wait_for()
            page.get_by_role("tab", name="Artifacts").click()
            page.get_by_text("confusion_matrix.svg").click()
            page.wait_for_function(
                "[...document.images].some(i => i.src.startsWith('blob:') && i.naturalWidth)"
            )
        finally:
            ui.terminate()
            _, errors = ui.communicate(timeout=60)

    assert errors.splitlines() == ["Starting the MLflow UI. Ctrl-C stops it.", "Stopped."]
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
