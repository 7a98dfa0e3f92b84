"""Confirmation pages for destructive actions. Each URL identifies one hold, session or claim."""

from collections.abc import Mapping

from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import gettext_noop

from distlock._conf.text import escape_invisible
from distlock._core.records import HolderInfo
from distlock._inspection.locks import describe_lock, end_hold
from distlock._inspection.sessions import end_session, find_session, get_session_databases
from distlock._logging import logger
from distlock._tasks.claims import ClaimInfo, clear_claim, list_claims
from distlock.exceptions import LockUnavailable

from . import _cells, _log
from ._entries import create_claim_holder
from ._pages import Page, build_holder_row, build_session_row, is_refresh
from ._text import encode_slug, format_participant, format_slug, render_text


class Action(Page):
    def has_permission(self) -> bool:
        return self.admin.has_release_permission(self.request)

    def render_prompt(
        self, template: str, title: str, name: str, **context: object
    ) -> HttpResponse:
        return self.render(template, title=title, name=render_text(name), slug=self.slug, **context)

    def get_return_url(self) -> str:
        return self.admin.get_page_url("change", self.slug)

    def redirect_back(self, message: str, level: int = messages.WARNING) -> HttpResponse:
        if not is_refresh(self.request):  # each refresh would queue another copy of `message`
            self.admin.message_user(self.request, message, level)
        return HttpResponseRedirect(self.get_return_url())

    def report_action(
        self, name: str, summary: str, params: Mapping[str, object], level: int = messages.SUCCESS
    ) -> HttpResponse:
        """Log and display `summary % params`. `summary` is an untranslated format string."""
        user, text = self.request.user, summary % params
        logger.warning("Lock %r, by %r in the admin: %s", name, user.get_username(), text)
        try:
            _log.record_action(user, name, text)
        except DatabaseError as error:  # on SQLite, a stalled holder blocks every write
            message = _("This could not be recorded in the admin log: %s") % error
            self.admin.message_user(self.request, message, messages.WARNING)
        return self.redirect_back(_(summary) % params, level)

    def report_missing_target(self, log_text: str, reason: str, no_op_message: str) -> HttpResponse:
        """Report `reason`, with the logged action whose summary contains `log_text`, if any.

        A resubmitted form must not show `no_op_message` if the first submission succeeded.
        """
        if entry := _log.find_entries(self.slug).filter(change_message__contains=log_text).first():
            params = {"user": entry.user.get_username(), "summary": _log.get_action_summary(entry)}
            message = _("By %(user)s: %(summary)s") % params
            return self.redirect_back(f"{reason} {message}", messages.SUCCESS)
        return self.redirect_back(f"{reason} {no_op_message}")


class Release(Action):
    def get(self, request: HttpRequest, fence: int) -> HttpResponse:
        name = self.find_name()
        if not (name and (holder := self._find_holder(name, fence))):
            return self._report_missing_claim(fence)
        title = _("Release this hold?")
        return self.render_prompt("release", title, name, holders=[build_holder_row(holder)])

    def post(self, request: HttpRequest, fence: int) -> HttpResponse:
        if not (name := self.find_name()):
            return self._report_missing_claim(fence)
        holder = self._find_holder(name, fence)
        params = {"fence": fence, "holder": holder and format_participant(holder)}
        try:
            # Redis deduplicates by `request_id`, even before the first submission is logged.
            if not end_hold(name, fence, request_id=f"{request.user.pk}-{fence}"):
                return self._report_missing_claim(fence)
        except LockUnavailable:
            if not holder:
                raise
            summary = gettext_noop(
                "Asked to release the hold with fence %(fence)d, of %(holder)s. "
                "No answer came, so this may or may not have been done."
            )
            return self.report_action(name, summary, params, messages.ERROR)
        summary = gettext_noop("Released the hold with fence %(fence)d, of %(holder)s.")
        entries = _log.find_entries(self.slug)
        if holder and not entries.filter(change_message__startswith=summary % params):
            return self.report_action(name, summary, params)
        return self.redirect_back(_("Released the hold with fence %d.") % fence, messages.SUCCESS)

    def _find_holder(self, name: str, fence: int) -> HolderInfo | None:
        return {holder.fence: holder for holder in describe_lock(name).holders}.get(fence)

    def _report_missing_claim(self, fence: int) -> HttpResponse:
        reason = _("That hold has already ended.")
        return self.report_missing_target(f"fence {fence},", reason, _("Nothing was released."))


class EndSession(Action):
    def dispatch(self, request: HttpRequest, *args: object, **kwargs: object) -> HttpResponseBase:
        try:
            return super().dispatch(request, *args, **kwargs)
        except DatabaseError as error:
            message = _("The session could not be ended: %s") % error
            return self.redirect_back(message, messages.ERROR)

    def get(self, request: HttpRequest, using: str, xid: str) -> HttpResponse:
        target = self._find_target(using)
        session = target and find_session(*target)
        if not (target and session and session.xid == xid and session.is_stale):
            return self._report_missing_claim(xid)
        title = _("End this session?")
        return self.render_prompt("end", title, target[0], sessions=[build_session_row(session)])

    def post(self, request: HttpRequest, using: str, xid: str) -> HttpResponse:
        target = self._find_target(using)
        if not (target and (session := end_session(*target, xid))):
            return self._report_missing_claim(xid)
        summary = gettext_noop(
            "Ended session %(pid)d, in transaction %(xid)s, of the database “%(using)s”."
        )
        return self.report_action(target[0], summary, vars(session))

    def _find_target(self, using: str) -> tuple[str, str] | None:
        name = self.find_name()
        aliases = [alias for alias in get_session_databases() if encode_slug(alias) == using]
        return (name, aliases[0]) if name and aliases else None

    def _report_missing_claim(self, xid: str) -> HttpResponse:
        reason = _("That transaction is over, or belongs to the holder.")
        log_text = f"transaction {escape_invisible(xid)},"
        return self.report_missing_target(log_text, reason, _("Nothing was ended."))


class ClearClaim(Action):
    """The page that shows and clears a claim. GET requires only the view permission."""

    def has_permission(self) -> bool:
        is_post = self.request.method == "POST"
        return super().has_permission() if is_post else Page.has_permission(self)

    def get_return_url(self) -> str:
        return self.admin.get_page_url("changelist")

    def get(self, request: HttpRequest, task: str) -> HttpResponse:
        if not (claim := self._find_claim(task)):
            return self._report_missing_claim(task)
        return self.render_prompt(
            "clear",
            _("Task claim"),
            claim.name,
            claim={
                **build_holder_row(create_claim_holder(claim)),
                "identity": _cells.render_task(claim),
            },
            kind=_cells.render_kind(claim),
            can_release=super().has_permission(),
        )

    def post(self, request: HttpRequest, task: str) -> HttpResponse:
        if not (claim := self._find_claim(task)):
            return self._report_missing_claim(task)
        params = {"task": escape_invisible(create_claim_holder(claim).label)}
        try:
            if clear_claim(claim.name, claim.task_id):
                summary = gettext_noop("Cleared the claim of task %(task)s.")
            else:  # the claim has just ended, or the command was retried after a lost reply
                summary = gettext_noop("Asked to clear the claim of task %(task)s, and it is gone.")
        except LockUnavailable:
            summary = gettext_noop(
                "Asked to clear the claim of task %(task)s. "
                "No answer came, so this may or may not have been done."
            )
            return self.report_action(claim.name, summary, params, messages.ERROR)
        return self.report_action(claim.name, summary, params)

    def _find_claim(self, task: str) -> ClaimInfo | None:
        claims = (claim for claim in list_claims() if encode_slug(claim.name) == self.slug)
        return next((claim for claim in claims if encode_slug(claim.task_id) == task), None)

    def _report_missing_claim(self, task: str) -> HttpResponse:
        reason = _("That claim has already ended.")
        log_text = f"[{format_slug(task)}]"
        return self.report_missing_target(log_text, reason, _("Nothing was cleared."))
