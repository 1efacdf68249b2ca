"""What people see: the terminal display and the HTML page."""
