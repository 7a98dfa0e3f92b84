from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.urls import path

from distlock import run_once
from distlock.admin import LockableAdminMixin, LockAdmin, LockModel
from tests.testapp.models import Item, Specimen


class ItemAdmin(LockableAdminMixin, admin.ModelAdmin):
    list_display = ["id", "stock", "locked_by"]
    list_editable = ["stock"]
    readonly_fields = ["locked_by"]


class SpecimenAdmin(LockableAdminMixin, admin.ModelAdmin):
    pass


def save_and_lock(self, request, obj, form, change):
    """Implement `save_model()` with a nested lock, like the shop's restock form."""
    obj.save()
    with obj.locked():
        obj.save()


@run_once("payment:{key}")
def charge_card(key):
    return "card-secret"


@login_required
def pay_order(request, key):
    return HttpResponse(charge_card(key))


site = admin.AdminSite(name="ops")
site.register(LockModel, LockAdmin)
site.register(Item, ItemAdmin)
site.register(Specimen, SpecimenAdmin)

urlpatterns = [
    path("admin/", admin.site.urls),
    path("ops/", site.urls),
    path("pay/<key>/", pay_order),
]
