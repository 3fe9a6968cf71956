_target_: orchestrator.models.mlp.mlp
hidden: [128, 64]
dropout: 0.1
