"""The read routes under /api/v1: each checks its parameters and asks one report."""

from laggard.collector.api.routes import comparing, core, detail, objectives

QUESTIONS = core.QUESTIONS | detail.QUESTIONS | objectives.QUESTIONS | comparing.QUESTIONS
