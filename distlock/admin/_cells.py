"""HTML fragments that the change list and the other pages share."""

from datetime import datetime

from django.utils.formats import date_format, number_format, time_format
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.timezone import localtime
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from distlock._core.records import HolderInfo, LockInfo, WaiterInfo, is_late, is_long
from distlock._tasks.claims import RUNNING, ClaimInfo

from ._text import format_process, render_text

KINDS = {
    "exclusive": gettext_lazy("Exclusive"),
    "shared": gettext_lazy("Shared"),
    "counted": gettext_lazy("Counted"),
    "claim": gettext_lazy("Task claim"),
}


def format_seconds(seconds: float) -> str:
    if seconds < 10:
        return _("%s s") % number_format(max(seconds, 0), 1)
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    parts = {"d": days, "h": hour, "m": minute, "s": second}
    if days:
        return _("%(d)d d %(h)d h") % parts
    if hours:
        return _("%(h)d h %(m)d min") % parts
    return _("%(m)d min %(s)d s") % parts if minutes else _("%s s") % second


def render_badge(text: object, style: str, title: str) -> SafeString:
    template = '<span class="distlock-badge distlock-{}" title="{}">{}</span>'
    return format_html(template, style, title, text)


def append_note(text: object, note: object) -> SafeString:
    return format_html('{}<span class="distlock-note">{}</span>', text, note)


def render_cell(label: object, content: object) -> SafeString:
    """Wrap `content` so that the stylesheet shows `label` above it on narrow screens."""
    return format_html('<div data-label="{}">{}</div>', label, content or "-")


def render_timestamp(timestamp: datetime) -> SafeString:
    local = localtime(timestamp) if timestamp.tzinfo else timestamp
    return append_note(date_format(local), time_format(local, "H:i:s"))


def render_kind(info: LockInfo | ClaimInfo) -> str:
    if isinstance(info, ClaimInfo):
        return append_note(KINDS["claim"], _("running") if info.state == RUNNING else _("queued"))
    if info.kind == "counted":
        usage = _("%(used)d of %(limit)d") % {"used": len(info.holders), "limit": info.limit}
        return append_note(KINDS[info.kind], usage)
    return str(KINDS[info.kind])


def render_task(claim: ClaimInfo) -> str:
    return append_note(render_text(claim.task_name), render_text(claim.task_id))


def render_participant(participant: HolderInfo | WaiterInfo) -> str:
    process = render_text(format_process(participant))
    return append_note(render_text(participant.label), process) if participant.label else process


def render_time_held(holder: HolderInfo) -> str:
    text = format_seconds(holder.held_for)
    if is_long(holder.held_for, holder.lease) and not holder.kept:
        return render_badge(text, "long", _("Held unusually long"))
    return append_note(text, _("kept by min_hold")) if holder.kept and holder.fence else text


def _is_renewal_late(holder: HolderInfo) -> bool:
    return is_late(holder.lease_left, holder.lease) and not holder.kept


def find_most_urgent_holder(holders: list[HolderInfo]) -> HolderInfo:
    """Return the item of `holders` with the least `lease_left`. Late renewals take precedence."""
    return min(holders, key=lambda holder: (not _is_renewal_late(holder), holder.lease_left))


def render_lease_bar(holder: HolderInfo) -> SafeString:
    total_seconds = holder.held_for + holder.lease_left if holder.kept else holder.lease
    is_overdue = _is_renewal_late(holder)
    remaining = format_seconds(holder.lease_left)
    bar = format_html(
        '<progress class="distlock-lease{}" max="100" value="{}" aria-hidden="true"></progress>',
        " distlock-late" * is_overdue,
        round(100 * holder.lease_left / max(total_seconds, holder.lease_left, 0.001)),
    )
    return append_note(bar, _("only %s") % remaining if is_overdue else remaining)
