from django.conf import settings
from django.core.wsgi import get_wsgi_application

settings.ROOT_URLCONF = "tests.rest_framework.site"
settings.DATABASES["default"]["CONN_MAX_AGE"] = None
application = get_wsgi_application()
