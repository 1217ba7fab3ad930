from tests.scripts.conftest import quick_runs, real_export  # noqa: F401
