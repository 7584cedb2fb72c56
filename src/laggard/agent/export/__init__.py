"""Sends slow traces to a tracing system over OTLP."""
