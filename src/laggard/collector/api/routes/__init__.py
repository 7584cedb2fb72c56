"""The read routes under /api/v1: each checks its parameters and asks one report."""

from laggard.collector.api.routes.core import QUESTIONS as QUESTIONS
