"""Adds up files into what a report needs, a block of records at a time."""
