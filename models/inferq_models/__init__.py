"""Everything about a model: images in, graphs built and checked, and how they run."""
