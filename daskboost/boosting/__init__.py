"""The round loop: optimisers, evaluation, stopping and checkpoints."""
