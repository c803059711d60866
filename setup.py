"""The distribution's metadata; tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import find_namespace_packages, setup

README = Path(__file__).with_name("README.md")
TRITON_HAS_WHEELS = 'platform_system == "Linux" and (platform_machine == "x86_64" or platform_machine == "aarch64")'
# From version 2 on, pygraphviz's wheels hold Graphviz itself.
PICTURES = ["jinja2", "pygments", "pygraphviz>=2"]

setup(
    name="gk-backend",
    version="0.1.0",
    description="A torch.compile backend that fuses gathers, arithmetic, reductions and scatters into few kernels",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_namespace_packages(include=["gk_backend", "gk_backend.*"]),
    package_data={"": ["py.typed", "*.h", "*.json"], "gk_backend.inspector.html.templates": ["*"]},
    install_requires=[
        "torch>=2.11",
        "sympy",
        "numpy",
        "platformdirs",
        "tabulate",
        "tqdm",
        "typing-extensions",
        f"triton>=3.6; {TRITON_HAS_WHEELS}",
    ],
    extras_require={
        "notebook": [*PICTURES, "ipywidgets", "jupyterlab"],
        "bench": ["ase", "chgnet", "e3nn", "matplotlib", "sevenn", "torch-geometric", "torchvision", "transformers"],
        "dev": [
            *PICTURES,
            "build",
            "expecttest",
            "hypothesis",
            "import-linter>=2.18",
            "ipykernel",
            "ipywidgets",
            "jupyterlab",
            "mypy",
            "nbclient",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scipy",
            "selenium",
            "setuptools>=77",
        ],
    },
    entry_points={"torch_dynamo_backends": ["graphkernel = gk_backend.backend:graphkernel"]},
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Topic :: Software Development :: Compilers",
        "Typing :: Typed",
    ],
)
