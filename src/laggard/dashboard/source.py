"""The collector that the pages ask. Streamlit runs them in the launcher's process, which sets it."""

from laggard.runtime.client import client_for
from laggard.runtime.config.settings import Settings

TIMEOUT_S = 60

client = client_for(Settings(), TIMEOUT_S)
