"""Objectives and metrics."""
