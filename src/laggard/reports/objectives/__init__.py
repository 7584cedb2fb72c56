"""Whether objectives are met, why not, and which to set."""
