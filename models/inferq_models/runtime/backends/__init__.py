"""One module for each back end, named as a `Device` names it. Each has a `BACKEND`."""
