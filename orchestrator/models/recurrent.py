"""A GRU or LSTM encoder and decoder, with or without attention."""

from typing import Any

import keras
from keras import ops

from orchestrator.config.checks import require_at_least, require_choice
from orchestrator.models.encoder_decoder import EncoderDecoder, attend

_LAYERS = {"gru": keras.layers.GRU, "lstm": keras.layers.LSTM}


class RecurrentSeq2Seq(EncoderDecoder):
    """Attention follows the decoder instead of feeding it, so it runs once for all positions."""

    def __init__(
        self,
        vocabulary_size: int,
        cell: str = "gru",
        attention: bool = False,
        width: int = 128,
        units: int = 256,
        dropout: float = 0.0,
    ) -> None:
        require_choice("model.cell", cell, _LAYERS)
        require_at_least("model.width", width, 1)
        require_at_least("model.units", units, 1)
        super().__init__(vocabulary_size, width, dropout, name=cell)
        self.attention = attention
        self.encoder = _LAYERS[cell](units, return_sequences=True, name="encoder")
        self.decoder = _LAYERS[cell](units, return_sequences=True, return_state=True, name="decoder")
        self.readout = keras.layers.Dense(width, name="readout")

    def encode(self, source: Any, training: bool = False) -> dict[str, Any]:
        memory = self.encoder(self.dropout(self.embedding(source), training=training))
        # Padding comes last, so picking each row's own last state saves a mask at every step.
        present = source != 0
        last = ops.sum(ops.cast(present, "int32"), axis=1) - 1
        summary = ops.sum(
            memory * ops.one_hot(last, ops.shape(source)[1], dtype=memory.dtype)[..., None], axis=1
        )
        state = {"hidden": [summary]}
        if isinstance(self.decoder, keras.layers.LSTM):
            state["hidden"].append(summary)
        if self.attention:
            state |= {"memory": memory, "present": present}
        return state

    def decode(
        self, tokens: Any, state: dict[str, Any], training: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        embedded = self.dropout(self.embedding(tokens), training=training)
        outputs, *hidden = self.decoder(embedded, initial_state=state["hidden"])
        if self.attention:
            context = attend(outputs, state["memory"], state["memory"], state["present"][:, None, :])
            outputs = ops.concatenate([outputs, context], axis=-1)
        return self.readout(self.dropout(outputs, training=training)), state | {"hidden": hidden}
