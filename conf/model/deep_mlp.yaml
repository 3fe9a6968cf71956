_target_: orchestrator.models.mlp.mlp
hidden: [512, 256, 256, 128, 128, 64, 64]
dropout: 0.0
