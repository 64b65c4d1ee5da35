"""Everything about a model: importing it, checking it, feeding it images and running it."""
