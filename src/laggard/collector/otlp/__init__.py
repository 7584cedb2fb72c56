"""Takes in spans over OTLP."""
