import keras
import numpy as np
from keras import layers, ops
from report import report

keras.utils.set_random_seed(2)
VOCABULARY, UNITS = 8, 32


def batches():
    while True:
        source = np.random.randint(2, VOCABULARY, (32, 3))
        target = source[:, ::-1] * (np.arange(3) < np.random.randint(2, 4, (32, 1)))
        yield (source, np.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=1)), target


class Reverser(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(VOCABULARY, 16)
        self.encoder = layers.GRU(UNITS)
        self.decoder = layers.GRU(UNITS, return_sequences=True)
        self.head = layers.Dense(VOCABULARY)

    def call(self, inputs):
        source, so_far = inputs
        state = self.encoder(self.embedding(source))
        return self.head(self.decoder(self.embedding(so_far), initial_state=state))


def masked_loss(labels, logits):
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    mask = ops.cast(labels != 0, losses.dtype)
    return ops.sum(losses * mask) / ops.sum(mask)


model = Reverser()
schedule = keras.optimizers.schedules.CosineDecay(0.03, decay_steps=120)
model.compile(optimizer=keras.optimizers.Adam(schedule), loss=masked_loss)
history = model.fit(batches(), steps_per_epoch=30, epochs=4, shuffle=False)

report(np.exp(-history.history["loss"][-1]), model, histories=[history])
