"""Consumes jobs: fetch, decode, batch, run, store."""
