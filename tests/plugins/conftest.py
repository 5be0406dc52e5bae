from tests.models.conftest import quick_compilation  # noqa: F401
from tests.operators.conftest import write  # noqa: F401
