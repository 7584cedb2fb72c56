"""Decodes OTLP exports."""
