"""A project: a folder with a strata.toml."""

from strata_build.project.model import CudaLibrary, Place, Project, Rules, TritonKernel, When
from strata_build.project.reading import SHIPPED_PROJECT, read_project

__all__ = ["SHIPPED_PROJECT", "CudaLibrary", "Place", "Project", "Rules", "TritonKernel", "When", "read_project"]
