from tests.run.conftest import empty_image_packages, quick_pycaffe  # noqa: F401
