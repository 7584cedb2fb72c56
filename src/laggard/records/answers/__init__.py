"""What each question is answered with, from the store to the terminal, the page and the alert."""
