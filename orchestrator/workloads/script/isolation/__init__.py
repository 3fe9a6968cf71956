"""Give a trial a private view of the working folder."""
