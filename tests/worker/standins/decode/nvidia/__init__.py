"""A package, so that it hides the one that inferq[gpu] installs."""
