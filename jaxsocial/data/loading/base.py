from jaxsocial.data.loading import Inputs as Inputs, Loader as Loader, Records as Records  # noqa: I001  # fmt: skip
