import re
from pathlib import Path
from uuid import uuid4

ROOT = Path(__file__).parents[2]
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))


def compile_examples(page, heading=None):
    """Yield each Python block of `page`, compiled so that tracebacks show its line numbers.

    `heading` selects one second-level section.
    """
    text = page.read_text()
    start, end = 0, len(text)
    if heading:
        start, end = re.search(rf"(?ms)^## {re.escape(heading)}\n.*?(?=^## |\Z)", text).span()
    for block in re.compile(r"(?ms)^```python\n(.*?)^```").finditer(text, start, end):
        yield compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec")


def execute_example(example, namespace):
    # Celery registers tasks by module and function name, so use a unique `__name__` for each run.
    namespace["__name__"] = f"tests.docs.example_{uuid4().hex}"
    exec(example, namespace)
