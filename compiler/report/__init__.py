"""What a compile did and measured, as tables that the terminal and `report.html` both show."""
