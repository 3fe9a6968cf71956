_target_: orchestrator.models.transformer.Transformer
width: 128
depth: 2
heads: 4
units: 256
dropout: 0.1
