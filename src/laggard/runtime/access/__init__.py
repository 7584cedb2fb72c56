"""Who is let in: tokens, TLS and listeners. Standard library only."""
