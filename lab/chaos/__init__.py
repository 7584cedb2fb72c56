"""`make chaos`: sends requests through a real recorder, agent and collector while it breaks them."""
