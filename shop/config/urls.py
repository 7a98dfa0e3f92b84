from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("", include("shop.urls")),
    path("api/", include("shop.api")),
    path("admin/", admin.site.urls),
]
