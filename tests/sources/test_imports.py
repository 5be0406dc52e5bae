import subprocess
import sys

from jaxsocial.sources import FORMATS


def test_no_reader_imports_jax_before_it_loads_a_network():
    modules = ("prepare", *FORMATS.values())
    imports = "; ".join(f"import jaxsocial.sources.{name}" for name in modules)
    code = f"import sys; {imports}; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
