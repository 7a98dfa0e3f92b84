from distlock._conf.clients import create_client_factory
from distlock._conf.settings import SOURCES, load_settings
from tests.docs.pages import ROOT, compile_examples


def test_documented_settings_are_valid(settings):
    sources = []
    for example in compile_examples(ROOT / "docs/deployment.md"):
        namespace = {"CACHES": {**settings.CACHES}}
        exec(example, namespace)
        settings.CACHES, settings.DISTLOCK = namespace["CACHES"], namespace["DISTLOCK"]
        config = load_settings()
        create_client_factory(config)  # opens no connection
        sources.append(config.source)
    assert set(sources) == set(SOURCES)
