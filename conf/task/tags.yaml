_target_: orchestrator.tasks.tags.Tagging
