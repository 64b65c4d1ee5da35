"""Models that are more than one graph: Python models written for Triton, and ensembles."""
