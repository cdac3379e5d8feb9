"""Runs wandb sweep files without a server, into the tidy table, and defines the panels that show them."""
