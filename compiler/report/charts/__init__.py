"""The report's pictures, as inline SVG and HTML. Each is drawn at a phone's width, and grows from there."""
