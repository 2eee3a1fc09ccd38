"""Finds the packages, of which four lie at the top level. pyproject.toml has everything else.

The links to them in src/xnnlower serve development. A checkout without symbolic links, as on Windows, has none.
"""

from setuptools import find_packages, setup

TOP_LEVEL = ["backend", "partitioner", "runtime", "serialization"]
found = [f"xnnlower.{name}" for name in find_packages(include=[f"{folder}*" for folder in TOP_LEVEL])]

setup(
    packages=sorted({*find_packages("src"), *found}),
    package_dir={"xnnlower": "src/xnnlower", **{f"xnnlower.{folder}": folder for folder in TOP_LEVEL}},
)
