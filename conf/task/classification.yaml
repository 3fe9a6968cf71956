_target_: orchestrator.tasks.classification.Classification
loss: null
metrics: null
class_weights: null
