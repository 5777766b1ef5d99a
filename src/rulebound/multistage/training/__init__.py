"""The training loop, its estimators, callbacks and checkpoints."""
