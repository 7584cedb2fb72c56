"""The sidecar: joins what recorders send, samples the host and the GPUs, spools and ships."""
