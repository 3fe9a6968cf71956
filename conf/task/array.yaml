_target_: orchestrator.tasks.arrays.ArrayRegression
loss: null
metrics: null
