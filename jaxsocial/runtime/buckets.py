"""Paths in a bucket. Only `paths.to_path` imports this, since epath is slow to import."""

from etils.epath import backend, gpath


class BucketPath(gpath.PosixGPath):
    """An epath path that never answers from fsspec's cache of listings.

    Other hosts write to the bucket too, so a listing is stale as soon as it is made. The only way
    to turn that cache off through epath is fsspec's global config, which is the user's.
    """

    @property
    def _backend(self) -> backend.Backend:
        chosen = super()._backend
        if chosen is backend.fsspec_backend:
            backend.fsspec_backend.fs(self).invalidate_cache()
        return chosen
