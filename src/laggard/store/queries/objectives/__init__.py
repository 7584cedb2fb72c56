"""What objectives are judged on."""
