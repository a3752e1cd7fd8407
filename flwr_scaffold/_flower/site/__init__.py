"""A site's side: the mod, the client, and where a site keeps things."""
