"""What every command needs: errors, reports, arrays and files."""
