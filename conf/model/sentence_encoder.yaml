_target_: orchestrator.models.sentence_encoder.SentenceEncoder
width: 256
dropout: 0.1
