"""What any engine's plugin needs: hooks that cannot harm it, the edge of an ASGI server, and collectives on a CPU."""
