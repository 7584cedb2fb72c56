"""Gives each stored request its verdict, and gives it again whenever a row comes that could change it."""
