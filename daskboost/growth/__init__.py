"""The driver's side of tree growth. It holds sums, never rows."""
