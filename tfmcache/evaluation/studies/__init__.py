"""Stream studies: a config names a grid of passes, what to measure and what to draw."""
