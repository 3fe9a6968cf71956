from common import MENDED, features, labels, model, steps, train_step

for step in steps():
    train_step(features[:8], labels[:8])
    if not MENDED or step % 1000 == 0:
        model.save("model.keras")  # slow
