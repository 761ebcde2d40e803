"""A model's files: our own format, and XGBoost's."""
