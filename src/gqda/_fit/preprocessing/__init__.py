"""From a summary to a `TrainingSet`. Shared by auto and mixture; start at `pipeline`."""
