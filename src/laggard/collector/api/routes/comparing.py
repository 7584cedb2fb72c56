from laggard.collector.api.routes.core import QUESTIONS as QUESTIONS
