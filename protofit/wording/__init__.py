"""The sentences of every plan and test-run. `machine`, `run`, `edit` and `plan` give the facts."""
