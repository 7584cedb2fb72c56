"""What requests' own times show, where no steps were recorded or the steps do not tell."""
