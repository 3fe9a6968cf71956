"""Why a run stopped being finite: replay to the first bad step, then experiment on that step."""
