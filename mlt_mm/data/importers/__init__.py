"""Parsers of file formats: annotation exports, class lists, benchmark downloads, PNG and TIFF."""
