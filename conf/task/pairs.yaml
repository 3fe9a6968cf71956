_target_: orchestrator.tasks.pairs.Pairs
shared: true
temperature: 0.1
match: null
