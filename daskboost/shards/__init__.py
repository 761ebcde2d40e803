"""The rows' side of training: row state, histograms, partitions and paging."""
