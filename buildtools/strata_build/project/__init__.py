"""A project: a folder with a strata.toml, or with a [tool.strata] in its pyproject.toml."""

from strata_build.project.declarations import CudaLibrary, TritonKernel
from strata_build.project.fields import Place, Rules, When
from strata_build.project.model import Project
from strata_build.project.reading import SHIPPED_PROJECT, read_project

__all__ = ["SHIPPED_PROJECT", "CudaLibrary", "Place", "Project", "Rules", "TritonKernel", "When", "read_project"]
