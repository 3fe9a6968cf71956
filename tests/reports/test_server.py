import pytest

from orchestrator.reports.page import comparison_page
from orchestrator.reports.ui import running_server
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import Query


@pytest.mark.slow
def test_reading_the_database_directly_gives_what_a_real_server_gives(cli, store, sweep, add_run):
    add_run('it\'s 50% "odd"', metrics={"train/loss": [1, 0.5]})
    deleted = add_run("deleted")
    store.client.delete_run(deleted)

    with running_server(store, None) as (address, _):
        server = open_store(address)
        for query in (
            {},
            {"trials": False},
            {"name": 'it\'s 50% "odd"'},
            {"id_prefix": sweep[:9]},
            {"tagged": {"host": "here"}},
        ):
            runs = list(store.search(Query(**query)))
            assert runs
            assert deleted not in [run.id for run in runs]
            assert runs == list(server.search(Query(**query)))
        assert store.curves(runs, "train/loss") == server.curves(runs, "train/loss")
        assert store.get_run(deleted) == server.get_run(deleted)
        # A command about a server's run names the server.
        served_page = comparison_page(server, [sweep]).replace(f" tracking.uri={address}", "")
        assert comparison_page(store, [sweep]) == served_page
        assert cli("ui", "--no-browser", f"tracking.uri={address}").stdout.startswith(
            f"{address}/#/experiments/"
        )
