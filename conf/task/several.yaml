_target_: orchestrator.tasks.several.SeveralOutputs
loss_weights: null
