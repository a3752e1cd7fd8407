"""The server's side: both strategies, and how their messages travel."""
