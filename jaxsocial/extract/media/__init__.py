"""Decodes the files themselves: `video`, with the help of `packets` and `hdr`, and `images`."""
