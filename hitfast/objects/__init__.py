"""Translating objects, given their masks, and leaving the background alone."""
