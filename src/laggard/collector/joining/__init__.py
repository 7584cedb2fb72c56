"""Makes one request of what several sources saw of a call, and revises it whenever another view of that call comes.

The recorder's rows go straight to `requests`, and other sources' to `inbox` and `spans`. Each step works out anew what
the stored rows give, and writes the difference. So it can be repeated, and the order of the rows does not matter.
"""
