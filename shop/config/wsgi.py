import os

from django.core.wsgi import get_wsgi_application
from django.urls import reverse

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.config.settings")

application = get_wsgi_application()
# Import the URLconf and views at startup, to reduce the latency of each process's first requests.
reverse("shop:products")
