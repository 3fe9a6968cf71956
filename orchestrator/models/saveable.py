"""A subclassed model that a `.keras` file can hold."""

import functools
import inspect
from typing import Any

import keras


class SaveableModel(keras.Model):
    """Its config is its constructor's arguments. Keras records those for a layer, but not for a model."""

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        model = super().__new__(cls)
        # As a function, because Keras would track a dict and look for weights in it.
        vars(model)["_bind"] = functools.partial(
            inspect.signature(cls.__init__).bind, None, *arguments, **named
        )
        return model

    def get_config(self) -> dict[str, Any]:
        _self, *arguments = vars(self)["_bind"]().arguments.items()
        return dict(arguments)
