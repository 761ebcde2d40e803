"""From users' inputs to aligned, binned blocks of rows."""
