"""What every part outside the engine shares: settings, access, the collector's client and small tools."""
