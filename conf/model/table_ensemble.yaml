# Its optimizer, schedule, length and batch size are in docs/tables.md.
_target_: orchestrator.models.table_ensemble.TableEnsemble
members: 4
hidden: [128, 128]
dropout: 0.05
bins: 48
number_width: 4
category_width: 8
