"""Mixtures of experts: first made dense, so that each token stands alone, and then cut down to the chosen experts."""
