"""support/ is a few packages in layers, and scripts use only what those export."""

import ast

import pytest

from harness.jobs import CONTEXT, EXPERT, LESSON_5, LESSONS, LLM_LESSONS, ROOT, WITH_SUPPORT
from tools.sync_support import PACKAGES, home, scripts


def imports(path):
    """Each (module, name) that a file imports, with relative modules as `support.NAME`."""
    package = path.parts[path.parts.index("support") : -1] if "support" in path.parts else ()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join(filter(None, [*start, node.module]))
            yield from ((module, alias.name) for alias in node.names)


def exports(package):
    return {name for _, name in imports(home(package) / package / "__init__.py")}


def support_imports(path):
    return [(module, name) for module, name in imports(path) if module.split(".")[0] == "support"]


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_says_what_it_is_for_and_imports_only_lower_layers(package):
    directory = home(package) / package
    assert ast.get_docstring(ast.parse((directory / "__init__.py").read_text()))
    allowed = {*PACKAGES[: PACKAGES.index(package) + 1]}
    for path in directory.glob("*.py"):
        used = {f"{module}.{name}".split(".")[1] for module, name in support_imports(path)}
        assert used <= allowed, path


@pytest.mark.parametrize("folder", WITH_SUPPORT)
def test_scripts_import_only_exports(folder):
    assert len(list((ROOT / folder / "support").iterdir())) <= 10
    for path in scripts(ROOT / folder):
        for module, name in support_imports(path):
            package = module.removeprefix("support.")
            is_export = package in PACKAGES and name in exports(package)
            assert is_export or (module == "support" and name in PACKAGES), f"{path}: {name}"


@pytest.mark.parametrize(
    "lesson", [*LESSONS, LESSON_5, *LLM_LESSONS, CONTEXT, EXPERT], ids=lambda path: path.stem
)
def test_a_lesson_imports_from_at_most_four_packages(lesson):
    assert 1 <= len({module for module, _ in support_imports(lesson)}) <= 4
