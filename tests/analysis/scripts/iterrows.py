import pandas as pd
from common import MENDED, features, labels, steps, train_step

frame = pd.DataFrame({"label": labels.repeat(80), "name": "row"})


def read_labels():
    if MENDED:
        return frame["label"].to_numpy()
    found = []
    for _, row in frame.iterrows():  # slow
        found.append(row["label"])
    return pd.array(found).to_numpy("int64")


for _ in steps():
    train_step(features, read_labels()[::80])
