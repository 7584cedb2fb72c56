"""The model of an engine whose steps were recorded: what each step should cost, and where its time went."""
