"""The Jinja environment of all pages, which escapes whatever is put into them."""

import jinja2


def page_templates(package: str) -> jinja2.Environment:
    """Returns an environment with the templates of `package`, and the common style sheet."""
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, "jaxsocial.text")]
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
