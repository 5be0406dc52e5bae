"""Runs the command line for `python -m jaxsocial`."""

from jaxsocial.cli import main

main()
