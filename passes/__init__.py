"""Graph in, graph out. A pass opens no file by name and knows no device."""
