_target_: orchestrator.models.cnn.cnn
filters: [32, 64]
hidden: [128]
dropout: 0.25
