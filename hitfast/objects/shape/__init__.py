"""Translating an object's outline as a sentence of points, and then colouring it."""
