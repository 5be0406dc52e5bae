"""Models from users' own files, as in `model.name=my_package:MyModel`.

jaxsocial works with a subclass of the user's class that has the same parameters. It checks the
model's outputs, and turns its errors into messages that name a file and line.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args, get_origin

import flax.linen as nn
import jax

from jaxsocial.config import fields
from jaxsocial.errors import UserError, unknown
from jaxsocial.models.base import EXAMPLES, Context, Model, Outputs, Params
from jaxsocial.plugins.modules import explain, location_of, plugin_class
from jaxsocial.plugins.source import Source

# Everything through which jaxsocial enters a model. `init` and `forward` reach `__call__`.
_CLASS_HOOKS = [name for name, value in vars(Model).items() if isinstance(value, classmethod)]
_METHOD_HOOKS = ("init", "forward", "loss", "inputs_to_normalize", "precompute")
_MISSING = dataclasses.MISSING

# Configs are equal only if their classes are, so each class is made once.
_loaded: dict[tuple[type[Model], str, tuple[str, ...]], type[Model]] = {}


def load_model(key: str, name: str, source: Source, groups: Iterable[str]) -> type[Model]:
    """Runs `source`, and returns the checked subclass of the model that `key=name` names.

    A model that declares no `param_groups` gets `groups`, which are compared with its top-level
    parameters once those exist.
    """
    model = plugin_class(key, name, source, Model, "jaxsocial.Model")
    groups = () if model.param_groups else tuple(sorted(set(groups)))
    identity = (model, source.digest, groups)
    if identity not in _loaded:
        where = f"{key}={name}"
        if model.__call__ is Model.__call__:
            raise UserError(f"{where}: define {model.__name__}.__call__(self, batch, context).")
        config = _config_class(model, where)
        checked = _checked_subclass(model, config, groups)
        config._model_class, config._source = checked, source
        _loaded[identity] = checked
    return _loaded[identity]


def _config_class(model: type[Model], where: str) -> Any:
    """Returns a subclass of the model's `Config` with the `name` that every model has."""
    declared = model.Config
    where = f"{where}: {model.__name__}.Config"
    is_decorated = "__dataclass_fields__" in vars(declared)
    if not dataclasses.is_dataclass(declared) or (
        inspect.get_annotations(declared) and not is_decorated
    ):
        raise UserError(f"{where} must be a dataclass. Put @dataclass(frozen=True) above it.")
    for field in dataclasses.fields(declared):
        if field.default is _MISSING and field.default_factory is _MISSING:
            raise UserError(f"{where}: give '{field.name}' a default.")
    checks = {}
    if hasattr(declared, "__post_init__"):
        checks["__post_init__"] = _located(declared.__post_init__, model, "Config")
    config = dataclasses.make_dataclass(
        declared.__name__,
        [("name", str, "")],
        bases=(declared,),
        namespace=checks,
        frozen=getattr(declared, "__dataclass_params__").frozen,  # noqa: B009 (not in the stubs)
    )
    _located(_check_settings, model, "Config")(config(), where)
    return config


def _check_settings(defaults: Any, where: str) -> None:
    """Refuses settings that would not come back the same from a run's config.yaml."""
    for key, field, default in fields.leaves(defaults):
        kind = field.type
        if get_origin(kind) is dict:
            entry = get_args(kind)[1]
            is_supported = entry is Any or fields.is_convertible(entry)
        else:
            is_supported = fields.is_convertible(kind)
        if not is_supported:
            raise UserError(f"{where}: annotate '{key}' as {fields.CONVERTIBLE}.")
        converted = fields.apply(defaults, {key: default}, f"{where}, default")
        if converted != defaults:
            raise UserError(f"{where}: the default of '{key}' is not of its annotated type.")


def _checked_subclass(model: type[Model], config: type, groups: tuple[str, ...]) -> type[Model]:
    def init(self: Model, *args: Any, **kwargs: Any) -> Any:
        variables = model.init(self, *args, **kwargs)
        _check_variables(self, variables, groups)
        return variables

    def apply(self: Model, variables: Params, *args: Any, **kwargs: Any) -> Any:
        outputs: Any = model.apply(self, variables, *args, **kwargs)
        if len(args) == 2 and isinstance(args[1], Context) and not kwargs:
            _check_outputs(self, outputs, args[0], has_default_loss=model.loss is Model.loss)
        return outputs

    methods = {name: getattr(model, name) for name in _METHOD_HOOKS} | {"init": init}
    namespace: dict[str, Any] = {
        "__module__": model.__module__,
        "__doc__": model.__doc__,
        "Config": config,
        "param_groups": model.param_groups or groups,
        "apply": nn.nowrap(apply),
    }
    for name, method in methods.items():
        namespace[name] = nn.nowrap(_located(method, model, name))
    for name in _CLASS_HOOKS:
        hook = inspect.getattr_static(model, name)
        if isinstance(hook, classmethod | staticmethod):
            namespace[name] = type(hook)(_located(hook.__func__, model, name))
        else:
            raise UserError(f"{_definition(model, name)}: put @classmethod above '{name}'.")
    return type(model.__name__, (model,), namespace)


def _check_variables(module: Model, variables: Mapping[str, Any], groups: tuple[str, ...]) -> None:
    if not variables.get("params"):
        raise UserError(f"{_definition(type(module), '__call__')}: the model has no parameters.")
    known = list(dict.fromkeys(map(module.group_of, variables["params"])))
    if module.example_width(module.config):
        known.append(EXAMPLES)
    for group in groups:
        if group not in known:
            raise unknown(
                "parameter group", group, known, "train.learning_rates or train.optimizers"
            )


def _check_outputs(module: Model, outputs: Outputs, batch: Any, has_default_loss: bool) -> None:
    """Refuses logits of the wrong shape, which the loss would broadcast without an error."""

    def refusal(fault: str) -> UserError:
        name = type(module).__name__
        return UserError(f"{_definition(type(module), '__call__')}: {name} must return {fault}.")

    if not isinstance(outputs, dict):
        raise refusal(f"a dict with 'logits' and 'embedding', not {type(outputs).__name__}")
    if not has_default_loss:
        return
    logits, groups = outputs.get("logits"), module.spec.schema.labels
    if not isinstance(logits, dict) or logits.keys() != groups.keys():
        raise refusal(f"'logits' as a dict with exactly these label groups: {', '.join(groups)}")
    for group, labels in batch.labels.items():
        if (shape := getattr(logits[group], "shape", None)) != labels.shape:
            raise refusal(f"logits of shape {labels.shape} for '{group}', not {shape}")


def _located(function: Callable[..., Any], model: type[Model], hook: str) -> Callable[..., Any]:
    """Wraps a hook so that its errors become a `UserError` with the user's file and line."""

    @functools.wraps(function)
    def located(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (UserError, MemoryError, jax.errors.JaxRuntimeError):
            raise  # these have their own messages
        except Exception as error:
            name = "__call__" if hook in ("init", "forward") else hook
            # Some errors never enter the user's code: a wrong signature, or a missing output.
            start = "" if location_of(error) else f"{_definition(model, name)}: "
            raise UserError(f"{model.__name__}.{name} fails: {start}{explain(error)}") from error

    return located


def _definition(model: type[Model], hook: str) -> str:
    """Returns the file and line at which the user defined a hook, or else the model's name."""
    for owner in model.__mro__[: model.__mro__.index(Model)]:
        function = vars(owner).get(hook)
        if code := getattr(inspect.unwrap(function or object), "__code__", None):
            return f"{code.co_filename}, line {code.co_firstlineno}"
    return model.__name__
