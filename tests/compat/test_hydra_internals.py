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
    user_files = [(file.package, file.values) for file in compat.composed_files(app, []) if file.is_users]
    assert user_files == [("model", {"owner": "user"})]
    assert not GlobalHydra.instance().is_initialized()


def test_hydras_parser_has_the_flags_that_we_read():
    options = vars(compat.get_args_parser().parse_intermixed_args(["-m", "a=1", "--config-dir", "d"]))
    assert (options["multirun"], options["overrides"], options["config_dir"]) == (True, ["a=1"], "d")
    assert {"help", "hydra_help", "cfg", "info", "package", "resolve"} <= options.keys()
    assert {"config_path", "config_name", "experimental_rerun", "shell_completion"} <= options.keys()


def test_a_file_can_be_composed_without_some_keys(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {width: 1, depth: 2}")
    app = compat.new_app(tmp_path, [])
    [file] = compat.composed_files(app, [])
    assert (file.path, file.package, file.is_users) == ("config", "", False)

    compat.leave_out_keys(app, {"config": {"model.width"}})

    assert app.compose_config("config", [], RunMode.RUN).model == {"depth": 2}


def test_a_function_of_the_override_grammar_can_be_wrapped():
    parser = compat.overrides_parser({"int": lambda cast, value: cast(value) + 1})
    assert parser.parse_override("a=int(2.5)").value() == 3
