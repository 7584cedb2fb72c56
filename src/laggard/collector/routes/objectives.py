"""Routes for objectives."""

from laggard.collector.routes.parameters import Question

QUESTIONS: dict[str, Question] = {}
