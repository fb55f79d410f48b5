from importlib import metadata

from fedbus_core.version import RELEASE


def test_roles_report_the_packages_version():
    assert metadata.version("fedbus") == RELEASE
