"""A subclassed seq2seq model with no `build`, `call` or `get_config`, which resumes, sweeps and chats.

python -m orchestrator +experiment=own_seq2seq
python -m orchestrator chat last
"""

import keras
import tensorflow as tf


class Chatbot(keras.Model):
    def __init__(self, vocabulary_size, units=128, dropout=0.1):
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary_size, units)
        self.encoder = keras.layers.GRU(units, return_sequences=True)
        self.decoder = keras.layers.GRU(units, return_sequences=True, return_state=True)
        self.attention = keras.layers.Attention()
        self.norm = keras.layers.LayerNormalization()
        self.dropout = keras.layers.Dropout(dropout)
        self.head = keras.layers.Dense(vocabulary_size)

    def encode(self, source):
        """The state is any nest of tensors that have one entry for each row."""
        present = source != 0
        memory = self.encoder(self.embedding(source))
        last = tf.math.count_nonzero(source, axis=1) - 1
        return {"memory": memory, "present": present, "hidden": tf.gather(memory, last, batch_dims=1)}

    def decode(self, tokens, state, training=False):
        """Gets whole answers in training, and one token at a time in a chat."""
        outputs, hidden = self.decoder(self.embedding(tokens), initial_state=state["hidden"])
        context = self.attention([outputs, state["memory"]], mask=[None, state["present"]])
        return self.dropout(self.norm(outputs + context), training=training), state | {"hidden": hidden}

    def project(self, outputs):
        """Kept apart from `decode`, so that the largest layer never runs on padding."""
        return self.head(outputs)
