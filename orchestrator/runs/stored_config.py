"""A run's `config.yaml`: the resolved config, without credentials."""

import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config.identity import learn_secrets
from orchestrator.config.schema import Config, as_dict
from orchestrator.errors import refuse_newer_format
from orchestrator.files import write_atomically
from orchestrator.inference.model_files import CONFIG
from orchestrator.redaction import needs_its_password, redact, with_environment

FORMAT = 1


def stored_values(config: Config) -> dict[str, Any]:
    learn_secrets(config)
    values = as_dict(config)
    return {key: redact(value, key, needs_its_password(key)) for key, value in values.items()}


def write_config(files: Path, config: Config) -> None:
    text = yaml.safe_dump(stored_values(config), allow_unicode=True, sort_keys=False)
    write_atomically(files / CONFIG, f"# format: {FORMAT}\n{text}")


def read_config(file: Path) -> dict[str, Any]:
    text = file.read_text("utf-8")
    if match := re.match(r"# format: (\d+)", text):
        refuse_newer_format(file, int(match[1]), FORMAT)
    return dict(with_environment(yaml.safe_load(text)))
