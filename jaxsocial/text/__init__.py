"""Puts users' text into terminals, spreadsheets, pages and pictures, where it stays text."""
