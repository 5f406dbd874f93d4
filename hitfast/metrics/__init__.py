"""Scoring translations against real photographs, for any model."""
