import keras
import numpy as np
import pandas as pd
from keras import layers
from report import report

keras.utils.set_random_seed(6)
table = pd.DataFrame({"age": np.random.uniform(20, 70, 700), "rooms": np.random.randint(1, 5, 700)})
table["city"] = np.random.choice(["서울", "부산", "대구"], 700).astype(object)
table["bought"] = ((table["age"] > 45) ^ (table["city"] == "부산")).astype(int)

normalize, lookup = layers.Normalization(), layers.StringLookup(output_mode="one_hot")
normalize.adapt(table[["age"]].to_numpy())
lookup.adapt(table["city"].to_numpy(dtype=object))
inputs = {
    "age": keras.Input((1,), name="age"),
    "rooms": keras.Input((1,), dtype="int64", name="rooms"),
    "city": keras.Input((1,), dtype="string", name="city"),
}
rooms = layers.CategoryEncoding(5, "multi_hot")(inputs["rooms"])
x = layers.Dense(24, "relu")(layers.concatenate([normalize(inputs["age"]), rooms, lookup(inputs["city"])]))
model = keras.Model(inputs, layers.Dense(1, "sigmoid")(x))
model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["accuracy"])

features = {"age": table["age"], "rooms": table["rooms"], "city": table["city"].to_numpy(dtype=object)}
history = model.fit(
    features, table["bought"], epochs=4, batch_size=30, shuffle=False, class_weight={0: 1, 1: 1.5}
)

report(history.history["accuracy"][-1], model, histories=[history])
