"""Admin pages for locks. For a custom `AdminSite`: `site.register(LockModel, LockAdmin)`."""

from django.contrib import admin

from distlock._admin_model import Lock as LockModel
from distlock.models import OutboxMessage, RunRecord

from ._lock_admin import LockAdmin
from ._mixin import LockableAdminMixin
from ._outbox import OutboxMessageAdmin
from ._run_records import RunRecordAdmin

__all__ = ["LockAdmin", "LockModel", "LockableAdminMixin", "OutboxMessageAdmin", "RunRecordAdmin"]

admin.site.register(LockModel, LockAdmin)
admin.site.register(RunRecord, RunRecordAdmin)
admin.site.register(OutboxMessage, OutboxMessageAdmin)
