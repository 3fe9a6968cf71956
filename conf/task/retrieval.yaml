_target_: orchestrator.tasks.retrieval.Retrieval
shared: true
temperature: 0.05
