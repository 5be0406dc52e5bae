import itertools
import os
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxsocial
from jaxsocial.runtime import COORDINATOR, caches
from jaxsocial.runtime.caches import cache_compilations
from tests.data.ragged import save_clips
from tests.training.tiny import TINY

FOLDER, MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_numbers = itertools.count()


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """JAX's cache as it is in a new user's process. Gives the folder that jaxsocial would use."""
    before = dict(jax.config.values)
    environment = {k: v for k, v in os.environ.items() if k.lower() not in (FOLDER, MIN_SECONDS)}
    monkeypatch.setattr(os, "environ", environment | {"XDG_CACHE_HOME": str(tmp_path)})
    jax.config.update(FOLDER, None)
    jax.config.update(MIN_SECONDS, 1.0)
    reset_cache()
    yield tmp_path / "jaxsocial" / "compiled"
    for name in (FOLDER, MIN_SECONDS):
        jax.config.update(name, before[name])
    reset_cache()


def compile_something():
    number = next(_numbers)
    jax.jit(lambda x: x + number)(np.float32(0))


def programs_in(folder):
    return len(list(folder.glob("*-cache")))


def test_only_what_is_compiled_inside_the_scope_is_kept(compiled):
    compile_something()
    with pytest.raises(KeyError), cache_compilations():
        with cache_compilations():
            compile_something()
        compile_something()
        raise KeyError
    assert (getattr(jax.config, FOLDER), getattr(jax.config, MIN_SECONDS)) == (None, 1.0)
    jax.config.update(MIN_SECONDS, 0)
    compile_something()
    assert programs_in(compiled) == 2


def test_the_users_own_settings_hold(compiled, tmp_path):
    jax.config.update(FOLDER, str(tmp_path / "mine"))
    with cache_compilations():
        compile_something()
    jax.config.update(MIN_SECONDS, 600)
    with cache_compilations():
        compile_something()
    assert programs_in(tmp_path / "mine") == 1 and not compiled.exists()
    assert getattr(jax.config, MIN_SECONDS) == 600


def test_several_hosts_use_no_cache_that_they_may_not_share(compiled, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with cache_compilations():
        compile_something()
    assert not compiled.exists()


def test_a_command_of_one_host_caches_from_its_start(compiled, monkeypatch):
    monkeypatch.delitem(sys.modules, "jax")
    os.environ[COORDINATOR] = "auto"
    caches.cache_all_compilations()
    assert FOLDER.upper() not in os.environ
    del os.environ[COORDINATOR]
    os.environ[MIN_SECONDS.upper()] = "5"
    caches.cache_all_compilations()
    assert (os.environ[FOLDER.upper()], os.environ[MIN_SECONDS.upper()]) == (str(compiled), "5")


def test_the_least_recently_used_programs_go_past_the_limit(compiled, monkeypatch):
    monkeypatch.setattr(caches, "MAX_COMPILED_BYTES", 250)
    compiled.mkdir(parents=True)
    for name, read, written in [("stale", 20, 20), ("read", 40, 10), ("new", 30, 30)]:
        (compiled / name).write_bytes(bytes(100))
        os.utime(compiled / name, (read, written))
    with cache_compilations():
        assert sorted(file.name for file in compiled.iterdir()) == ["new", "read"]


def test_the_library_leaves_jaxs_settings_as_they_were(tiny_run, clips, tmp_path):
    before = dict(jax.config.values)
    assert jaxsocial.train("msgrm/demo", TINY, data=clips.path, out=tiny_run)["step"] == 20
    assert jaxsocial.load(tiny_run).predict(save_clips(tmp_path / "a.npz", [clips[5]]))
    assert jax.config.values == before
    assert before[MIN_SECONDS] == float(os.environ.get(MIN_SECONDS.upper(), 1))
