"""Times the calls that pass through it on their way to one upstream."""
