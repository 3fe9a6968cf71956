_target_: orchestrator.tasks.regression.Regression
loss: null
metrics: null
