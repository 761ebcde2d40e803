"""The exact method: trees grown on sorted columns, with every distinct value as a candidate."""
