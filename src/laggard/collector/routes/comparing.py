"""Routes for comparisons and what-ifs."""

from laggard.collector.routes.parameters import Question

QUESTIONS: dict[str, Question] = {}
