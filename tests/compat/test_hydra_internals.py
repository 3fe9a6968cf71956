"""The private parts of Hydra that we use. A failure here means that Hydra has changed them."""

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from orchestrator.compat import hydra as compat


def test_the_users_file_wins_and_is_known_as_theirs(tmp_path):
    for owner in ("packaged", "user"):
        (tmp_path / owner / "model").mkdir(parents=True)
        (tmp_path / owner / "model" / "small.yaml").write_text(f"owner: {owner}")
    (tmp_path / "packaged" / "config.yaml").write_text("defaults: [{model: small}]")

    app = compat.new_app(tmp_path / "packaged", [tmp_path / "user"])

    assert app.compose_config("config", [], RunMode.RUN).model.owner == "user"
    assert list(compat.user_files(app, [])) == [("model", {"owner": "user"})]
    assert not GlobalHydra.instance().is_initialized()


def test_hydras_parser_has_the_flags_that_we_read():
    options = vars(compat.get_args_parser().parse_intermixed_args(["-m", "a=1", "--config-dir", "d"]))
    assert (options["multirun"], options["overrides"], options["config_dir"]) == (True, ["a=1"], "d")
    assert {"help", "hydra_help", "cfg", "info", "package", "resolve"} <= options.keys()
    assert {"config_path", "config_name", "experimental_rerun", "shell_completion"} <= options.keys()
