"""The fitted model: prediction, explanation and files."""
