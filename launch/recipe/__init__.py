"""Recipes: their schema, reading them, and the shipped ones. Imports no torch."""
