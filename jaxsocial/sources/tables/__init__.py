"""Reads users' tables: files, columns and cells."""
