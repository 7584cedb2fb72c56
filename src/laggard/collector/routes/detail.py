"""Routes for ranks, GPUs and single requests."""

from laggard.collector.routes.parameters import Question

QUESTIONS: dict[str, Question] = {}
