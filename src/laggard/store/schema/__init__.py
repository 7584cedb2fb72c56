"""The tables, and how a store gets them."""
