"""Reads an application's spans."""
