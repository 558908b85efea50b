"""pyproject.toml has all else. It can give a folder another name, but not a file."""

from setuptools import setup
from setuptools.command.build_py import build_py


class WithDemo(build_py):
    """oarlock/demo.py is a symlink, which a zip or a clone may have turned into a line of text."""

    def find_package_modules(self, package, folder):
        modules = super().find_package_modules(package, folder)
        if package != "oarlock":
            return modules
        demo = (package, "demo", "examples/byte_transformer.py")
        return [module for module in modules if module[1] != "demo"] + [demo]


setup(cmdclass={"build_py": WithDemo})
