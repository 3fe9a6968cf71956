"""The version of the rules that turn a config into a model's inputs, targets, loss and update.

Correcting such a rule changes what trained weights mean. So a run records the version that it started under
and keeps it, as do its forks, and the later trials of a sweep.

1. Every number target is standardised, every image is scaled, and replicas clip before they sum.
2. The loss and the model decide what is scaled, and replicas sum first.
"""

FIRST, LATEST = 1, 2
