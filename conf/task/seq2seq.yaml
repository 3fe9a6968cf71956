_target_: orchestrator.tasks.seq2seq.Seq2Seq
beam: 1
max_length: null
samples: 8
