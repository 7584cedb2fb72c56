"""Takes in batches and spans, and stores them."""
