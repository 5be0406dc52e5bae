"""The pictures, videos and page of `predict --render`."""
