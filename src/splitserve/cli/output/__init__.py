"""What the commands show: tables, JSON, plots and progress."""
