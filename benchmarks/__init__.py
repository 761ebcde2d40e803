"""Comparisons with other libraries. README.md says how to run them."""
