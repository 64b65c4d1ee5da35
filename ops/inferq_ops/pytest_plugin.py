"""Fixtures that give tests a real local stack."""
