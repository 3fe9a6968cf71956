_target_: orchestrator.tasks.similarity.Similarity
shared: true
