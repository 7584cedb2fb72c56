"""What each dashboard shows: rows of panels, the same for both data sources where both can answer."""

from laggard.grafana.pages import objectives, overview, ranks, shapes, slow

PAGES = (overview.PAGE, shapes.PAGE, ranks.PAGE, slow.PAGE, objectives.PAGE)
