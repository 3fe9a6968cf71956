# Needs model.preset. Its optimizer, schedule, length and batch size are in docs/pretrained.md.
_target_: orchestrator.models.pretrained.model.pretrained
preset: null
revision: null
pooling: null
dropout: null
head_rate: 30.0
