"""What LightGBM and XGBoost call their parameters, objectives and metrics, and what those are here."""
