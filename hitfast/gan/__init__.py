"""What the models share: layers, the frozen backbone and its critic, and losses."""
