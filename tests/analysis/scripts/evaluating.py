from common import MENDED, features, labels, model, steps, train_step

for step in steps():
    train_step(features, labels)
    if not MENDED or step % 1000 == 0:
        model.predict(features, batch_size=1, verbose=0)  # slow
