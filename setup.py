"""Maps the top-level recipes and site files into the package. All else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["medkdu", "medkdu.*"]), "medkdu.configs", "medkdu.sites"],
    package_dir={"medkdu": "medkdu", "medkdu.configs": "configs", "medkdu.sites": "sites"},
)
