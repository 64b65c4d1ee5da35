"""All that inferq keeps in Redis. `keys` names every key, and the scripts in `lua/` make every change of state."""
