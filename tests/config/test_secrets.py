from orchestrator.config.secrets import (
    holds_hidden,
    override_without_secrets,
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
    hidden = without_secrets(values)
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
