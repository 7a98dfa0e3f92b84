"""The Activity pages: recent statistics for all name patterns, or for one pattern."""

from collections.abc import Callable
from operator import itemgetter, methodcaller
from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.utils.formats import number_format
from django.utils.timezone import localtime
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from distlock._activity.counters import MAX_TEXT_LENGTH
from distlock._activity.metrics import ACQUIRED, BUSY, HELD, LOST, WAITED, Metrics, format_duration
from distlock._activity.report import Incident, Pattern, Report, read_report
from distlock._activity.store import DAY, HOUR, WEEK
from distlock._conf.process import get_process
from distlock._conf.text import escape_invisible

from ._entries import REDIS_ERRORS
from ._graphs import Graph, Series
from ._pages import Page
from ._text import encode_slug, render_text

MAX_PATTERNS, MAX_WAITERS, MAX_ROWS, MAX_INCIDENTS = 50, 3, 10, 20

PERIODS = {
    "hour": (HOUR, gettext_lazy("Last hour")),
    "day": (DAY, gettext_lazy("Last day")),
    "week": (WEEK, gettext_lazy("Last week")),
}
#: Maps `Incident.kind` to its title and the format string for `Incident.detail`.
INCIDENTS = {
    "slow": (gettext_lazy("Slow wait"), gettext_lazy("Held by %s")),
    "deadlock": (gettext_lazy("Deadlock"), gettext_lazy("The cycle: %s")),
    "lost": (gettext_lazy("Lost"), gettext_lazy("Because %s")),
    "takeover": (gettext_lazy("Takeover"), gettext_lazy("From %s, whose lease ran out")),
    "ended": (gettext_lazy("Transaction ended"), gettext_lazy("A former holder's, in %s")),
    "forced": (gettext_lazy("Forced release"), gettext_lazy("The hold with %s")),
}


class Activity(Page):
    report: Report

    def get(self, request: HttpRequest) -> HttpResponse:
        period = request.GET.get("period", "")
        self.period = period if period in PERIODS else "day"
        self.pattern_slug = request.GET.get("pattern", "")
        context: dict[str, Any] = {
            "title": _("Activity"),
            "periods": [
                (label, self._build_url(period=name), name == self.period)
                for name, (_seconds, label) in PERIODS.items()
            ],
            "overview_url": self.pattern_slug and self._build_url(pattern=""),
        }
        try:
            if not get_process().settings.activity:
                return self.render("activity", is_disabled=True, **context)
            self.report = read_report(PERIODS[self.period][0])
        except REDIS_ERRORS as error:
            return self.render("activity", redis_error=error, **context)
        patterns = {encode_slug(pattern.key): pattern for pattern in self.report.patterns}
        if not self.pattern_slug:
            context |= self._get_overview_context(self.report.patterns)
        elif self.pattern_slug in patterns:
            context |= self._get_pattern_context(patterns[self.pattern_slug])
        return self.render("activity", since=localtime(self.report.since), **context)

    def _get_overview_context(self, patterns: list[Pattern]) -> dict[str, Any]:
        graphs = []
        if patterns and (top := patterns[0]).total[WAITED]:
            total = self._create_series(_("All patterns"), "pale", _get_seconds_waited, *patterns)
            graphs = [self._create_wait_graph(top, escape_invisible(top.pattern), total)]
        return {
            "graphs": graphs,
            "patterns": [self._build_pattern_row(pattern) for pattern in patterns[:MAX_PATTERNS]],
            "hidden_pattern_count": max(len(patterns) - MAX_PATTERNS, 0),
            **self._get_incident_context(self.report.incidents),
        }

    def _get_pattern_context(self, pattern: Pattern) -> dict[str, Any]:
        return {
            "title": escape_invisible(pattern.pattern),
            "patterns": [self._build_pattern_row(pattern)],
            "graphs": self._create_graphs(pattern),
            "names": [
                {**self._build_lock_link(name), **_format_totals(metrics)}
                for name, metrics in pattern.get_top_names()[:MAX_ROWS]
            ],
            "labels": [
                {"label": render_text(label), **_format_totals(metrics)}
                for label, metrics in pattern.get_top_holders()[:MAX_ROWS]
            ],
            **self._get_incident_context(self.report.get_incidents(pattern)),
        }

    def _create_graphs(self, pattern: Pattern) -> list[Graph]:
        def create_duration_graph(title: str, kind: str) -> Graph:
            def get_median(metrics: Metrics) -> float:
                return (metrics.get_percentiles(kind) or [0])[0]

            get_max = methodcaller("get_seconds", kind.upper())
            longest = self._create_series(_("Longest"), "pale", get_max, pattern)
            median = self._create_series(_("Median"), "strong", get_median, pattern)
            return Graph(title, self.report, [longest, median], format_duration)

        outcomes = [
            self._create_series(_("Acquired"), "pale", itemgetter(ACQUIRED), pattern),
            self._create_series(_("Busy or lost"), "alarm", lambda m: m[BUSY] + m[LOST], pattern),
        ]
        return [
            self._create_wait_graph(pattern, _("Time waited")),
            Graph(_("Acquisitions"), self.report, outcomes, _format_count),
            create_duration_graph(_("Each wait"), WAITED),
            create_duration_graph(_("Each hold"), HELD),
        ]

    def _create_wait_graph(self, pattern: Pattern, label: str, *background: Series) -> Graph:
        series = self._create_series(label, "strong", _get_seconds_waited, pattern)
        return Graph(_("Time waited"), self.report, [*background, series], format_duration)

    def _create_series(
        self, label: str, style: str, get_value: Callable[[Metrics], float], *patterns: Pattern
    ) -> Series:
        intervals = ([item.timeline[start] for item in patterns] for start in self.report.starts)
        return Series(label, style, [sum(map(get_value, metrics)) for metrics in intervals])

    def _build_pattern_row(self, pattern: Pattern) -> dict[str, Any]:
        return {
            "pattern": render_text(pattern.pattern),
            "url": self._build_url(pattern=encode_slug(pattern.key)),
            "waiters": [
                (render_text(label), format_duration(metrics.get_seconds(WAITED)))
                for label, metrics in pattern.get_top_waiters()[:MAX_WAITERS]
                if label
            ],
            "graph": self._create_wait_graph(pattern, _("Time waited")),
            "wait": pattern.total.format_percentiles(WAITED),
            "hold": pattern.total.format_percentiles(HELD),
            **_format_totals(pattern.total),
        }

    def _get_incident_context(self, incidents: list[Incident]) -> dict[str, Any]:
        visible = incidents if "incidents" in self.request.GET else incidents[:MAX_INCIDENTS]
        return {
            "incidents": [self._build_incident_row(incident) for incident in visible],
            "incident_count": len(incidents) > len(visible) and len(incidents),
            "all_incidents_url": self._build_url(incidents="all"),
        }

    def _build_incident_row(self, incident: Incident) -> dict[str, Any]:
        title, detail = INCIDENTS.get(incident.kind, (incident.kind, "%s"))
        return {
            "at": localtime(incident.at),
            "title": title,
            "count": incident.count,
            "waited": incident.waited and format_duration(incident.waited),
            "label": render_text(incident.label),
            "detail": render_text(detail % (incident.detail or _("someone else"))),
            **self._build_lock_link(incident.name),
        }

    def _build_lock_link(self, name: str) -> dict[str, Any]:
        url = len(name) <= MAX_TEXT_LENGTH and self.admin.get_page_url("change", encode_slug(name))
        return {"name": render_text(name), "url": url}

    def _build_url(self, **overrides: str) -> str:
        query = {"period": self.period, "pattern": self.pattern_slug, **overrides}
        query = {key: value for key, value in query.items() if value}
        return f"{self.admin.get_page_url('activity')}?{urlencode(query)}"


def _get_seconds_waited(metrics: Metrics) -> float:
    return metrics.get_seconds(WAITED)


def _format_count(number: float) -> str:
    return number_format(int(number), force_grouping=True)


def _format_totals(metrics: Metrics) -> dict[str, str]:
    return {
        key: format_duration(value) if isinstance(value, float) else _format_count(value)
        for key, value in metrics.get_totals().items()
    }
