_target_: orchestrator.models.recurrent.RecurrentSeq2Seq
cell: gru
attention: true
width: 128
units: 256
dropout: 0.2
