"""Settings for the trials. `Environment._configure_django()` adds the servers' addresses."""

SECRET_KEY = "benchmarks"
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = ["distlock", "benchmarks.store"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# CommonMiddleware sets Content-Length, which the sale workload's client requires.
MIDDLEWARE = ["django.middleware.common.CommonMiddleware"]
