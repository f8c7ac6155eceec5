import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)


def test_link_targets_exist():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
