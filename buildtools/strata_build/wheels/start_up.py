"""The files by which a main wheel acts as Python starts. Until one of its modules is imported, they import nothing."""

from strata_build.project import Project
from strata_kernels.runtime.discovery import project_folder

# If strata-kernels has been uninstalled, the library must still import.
_FIND_LIBRARY = """
def find_library(name):
    try:
        from strata_kernels.activation.on_import import find_library
    except ModuleNotFoundError:
        return None
    return find_library({project!r}, name)
"""


def start_up_files(project: Project) -> dict[str, bytes]:
    """They make the declared extensions importable, and activate the project as its library is imported."""
    stem = project_folder(project.name).replace("/", "-")
    module = f"_{stem.replace('-', '_')}_start"
    statements = []
    if names := tuple(extension.name for extension in project.extensions):
        loading = "__import__('strata_kernels.runtime.extensions.loading', fromlist=['*'])"
        statements.append(f"sys.meta_path.append({_finder(names, f'{loading}.find_declared({project.name!r}, name)')})")
    if names := project.activate_on:
        statements.append(f"sys.meta_path.insert(0, {_finder(names, f'__import__({module!r}).find_library(name)')})")
    if not statements:
        return {}
    line = "; ".join(["import sys", *statements]) + "\n"
    source = f"def start():\n    {line}" + (_FIND_LIBRARY.format(project=project.name) if project.activate_on else "")
    # Python 3.15 and later call what a .start file names in place of the .pth file's line, which 3.18 ignores.
    files = {f"{stem}.pth": line, f"{stem}.start": f"{module}:start\n", f"{module}.py": source}
    return {name: text.encode() for name, text in files.items()}


def _finder(names: tuple[str, ...], find: str) -> str:
    find_spec = f"lambda self, name, *others, **options: {find} if name in {names!r} else None"
    return f"type('StrataFinder', (), {{'find_spec': {find_spec}}})()"
