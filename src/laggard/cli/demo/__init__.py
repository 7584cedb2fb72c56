"""A recording of real vLLM, and what plays it to an agent."""
