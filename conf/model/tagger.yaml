_target_: orchestrator.models.tagger.Tagger
width: 128
depth: 4
dropout: 0.2
