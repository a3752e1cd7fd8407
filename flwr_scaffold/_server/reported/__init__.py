"""What the server reports: a round's account, the history file and the alarm."""
