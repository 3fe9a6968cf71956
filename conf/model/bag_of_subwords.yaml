_target_: orchestrator.models.text.bag_of_subwords
width: 128
hidden: []
dropout: 0.3
