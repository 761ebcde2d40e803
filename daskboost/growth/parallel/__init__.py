"""The ways in which processes that hold different rows agree on splits."""
