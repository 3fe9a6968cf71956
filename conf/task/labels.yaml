_target_: orchestrator.tasks.labels.MultiLabel
loss: null
metrics: null
threshold: null
