"""The `inferq` command and the local stack."""
