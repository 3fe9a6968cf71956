"""The programs' shared last lines: all that they have computed, in a form that can be compared."""

import hashlib
import json
import random

import numpy as np


def report(score, *models, histories=(), **more):
    """`score` says how well the program has learned. Higher is better."""
    digest = hashlib.sha256()
    for model in models:
        optimizer = getattr(model, "optimizer", None)
        for variable in [*model.weights, *(optimizer.variables if optimizer else [])]:
            digest.update(np.asarray(variable.numpy()).tobytes())
    curves = [{"epoch": each.epoch, **each.history} for each in histories]
    draws = [random.random(), np.random.rand()]
    facts = {"score": float(score), "weights": digest.hexdigest(), "curves": curves, "draws": draws, **more}
    print("RESULT", json.dumps(facts))
